"""Clustering: its metrics, its models, the absence of labels, and its outputs."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sections import make_tissue, to_frame
from sklearn import metrics
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from test_docs import extract_code, extract_commands

from amgcn import SFGCN, AMGCNClassifier, AMGCNClusterer, InputError
from amgcn.methods.clustering import auto, mixture
from amgcn.tasks.clustering import Clustering

pytestmark = pytest.mark.usefixtures("no_report")

SECTION_OPTIONS = "--nodes", "cells.csv", "--coordinates", "x,y", "--task", "clustering"


@pytest.fixture(autouse=True)
def shorten_search(monkeypatch):
    monkeypatch.setattr(auto, "MIXTURES_PER_SMOOTHING", 1)


def make_communities(seed=0, count=3, separation=2.0, homophily=0.9, size=50):
    """Return features, a graph and the communities. Column i marks community i."""
    rng = np.random.default_rng(seed)
    truth = np.arange(count * size) % count
    features = rng.normal(size=(len(truth), 10)) + separation * np.eye(10)[truth]
    sources = np.repeat(np.arange(len(truth)), 4)
    is_inside = rng.random(len(sources)) < homophily
    communities = np.where(is_inside, truth[sources], rng.integers(count, size=len(sources)))
    targets = count * rng.integers(size, size=len(sources)) + communities
    graph = sp.csr_array((np.ones(len(sources)), (sources, targets)), shape=(len(truth),) * 2)
    return features, (graph + graph.T).sign(), truth


def build_clusterer(model, cluster_count=3, **parameters):
    if model == "amgcn" or isinstance(model, type):
        parameters = {"epochs": 15, "nhid1": 16} | parameters
    return AMGCNClusterer(model, cluster_count, random_state=0, **parameters)


def write_section(name="cells.csv", seed=0):
    frame = to_frame(make_tissue(seed))
    frame.to_csv(name, index=False)
    return frame


@pytest.mark.parametrize(("class_count", "cluster_count"), [(4, 4), (2, 5), (1, 1), (3, 1)])
def test_metrics_match_scikit_learn(class_count, cluster_count):
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=80)
    clusters = (labels + rng.binomial(3, 0.2, 80)) % cluster_count
    task = Clustering.from_count(cluster_count)
    scores = task.compute_metrics(task.reported_metrics, labels, np.eye(cluster_count)[clusters])
    assert scores["adjusted_rand_index"] == pytest.approx(
        metrics.adjusted_rand_score(labels, clusters)
    )
    assert scores["normalized_mutual_information"] == pytest.approx(
        metrics.normalized_mutual_info_score(labels, clusters)
    )


def test_accuracy_uses_the_best_matching_and_not_the_greedy_one():
    labels = np.repeat([0, 0, 1], [5, 4, 4])
    clusters = np.repeat([0, 1, 0], [5, 4, 4])
    assert Clustering.from_count(2).compute_accuracy(labels, np.eye(2)[clusters]) == 8 / 13


def test_one_iteration_without_shrinkage_is_linear_discriminant_analysis(monkeypatch):
    monkeypatch.setattr(mixture, "SHRINKAGE", 0)
    features, _, truth = make_communities(separation=1)
    features = features[20:]  # the classes differ in size
    truth = truth[20:]
    expected = (
        LinearDiscriminantAnalysis(solver="lsqr").fit(features, truth).predict_proba(features)
    )
    actual = mixture.Discriminant.fit(features, truth, 3).predict_probabilities(features)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("model", ["amgcn", "auto", "kmeans", "leiden"])
def test_each_model_finds_communities_ignores_labels_and_reloads(model, tmp_path):
    features, graph, truth = make_communities(separation=4)
    fitted = build_clusterer(model).fit(features, truth, graph)
    assert metrics.adjusted_rand_score(truth, fitted.labels_) > 0.8
    assert fitted.scores_["adjusted_rand_index"] == pytest.approx(
        metrics.adjusted_rand_score(truth, fitted.labels_)
    )
    shuffled = clone(fitted).fit(features, np.random.default_rng(0).permutation(truth), graph)
    np.testing.assert_array_equal(shuffled.labels_, fitted.labels_)
    np.testing.assert_array_equal(shuffled.embedding_, fitted.embedding_)
    assert shuffled.scores_["adjusted_rand_index"] < 0.1
    loaded = AMGCNClusterer.load(fitted.save(tmp_path / "run"))
    np.testing.assert_array_equal(loaded.predict(features, graph), fitted.labels_)
    with pytest.raises(InputError, match="clustering model"):
        AMGCNClassifier.load(tmp_path / "run")


def test_auto_weighs_the_informative_graph_and_labels_a_new_one():
    features, graph, truth = make_communities(separation=1.2)
    noise = make_communities(seed=1, homophily=0)[1]
    fitted = build_clusterer("auto").fit(features, graph={"signal": graph, "noise": noise})
    weights = fitted._result.document.runs[0]["smoothing"]["weights"]
    assert weights["signal"] > 4 * weights["noise"]
    baseline = build_clusterer("kmeans").fit_predict(features)
    assert metrics.adjusted_rand_score(truth, baseline) < 0.5
    assert metrics.adjusted_rand_score(truth, fitted.labels_) > 0.9
    new_features, new_graph, _ = make_communities(seed=2, separation=1.2)
    predicted = fitted.predict(new_features, {"signal": new_graph, "noise": noise})
    assert np.mean(predicted == fitted.labels_) > 0.9  # the same numbers for the same communities


def test_auto_clusters_word_counts_and_reloads(tmp_path):
    _, graph, truth = make_communities()
    rng = np.random.default_rng(0)
    rates = np.where(np.arange(90) % 3 == truth[:, None], 0.12, 0.04)
    words = sp.csr_array((rng.random(rates.shape) < rates).astype(np.float32))
    fitted = build_clusterer("auto").fit(words, graph=graph)
    assert fitted.model_.fitted_weights[0].weights["projection.is_angular"]
    assert metrics.adjusted_rand_score(truth, fitted.labels_) > 0.9
    loaded = AMGCNClusterer.load(fitted.save(tmp_path / "run"))
    np.testing.assert_array_equal(loaded.predict(words, graph), fitted.labels_)


@pytest.mark.parametrize("count", [2, 5])
def test_the_number_of_clusters_is_selected_and_markers_are_found(count):
    features, graph, truth = make_communities(count=count, separation=5, size=25)
    frame = pd.DataFrame(features).add_prefix("column")
    with pytest.warns(UserWarning, match=f"selected {count} clusters: .* silhouette"):
        fitted = build_clusterer("kmeans", None).fit(frame, graph=graph)
    assert fitted.n_clusters_ == count
    for number, cluster in enumerate(fitted.clusters_):
        is_member = fitted.labels_ == number
        assert cluster["size"] == is_member.sum()
        column = frame[f"column{np.bincount(truth[is_member]).argmax()}"]
        effect = (column[is_member].mean() - column[~is_member].mean()) / column.std(ddof=0)
        assert cluster["markers"][0] == {
            "column": column.name,
            "effect": pytest.approx(effect, 0.01),
        }


def test_stability_separates_structure_from_noise():
    structured, noise = (
        build_clusterer("kmeans", 5).fit(make_communities(count=5, separation=separation)[0])
        for separation in (8, 0)
    )
    assert structured.stability_ > 0.95
    assert noise.stability_ < 0.6


@pytest.mark.parametrize("batch_size", [0, 32])
def test_an_edited_loss_trains_the_model(batch_size):
    class ConstantTarget(SFGCN):
        def unsupervised_loss(self, outputs, context, settings):
            assert len(context) == len(outputs[-1])
            return (outputs[-1] - 1).square().mean()

    features, graph, _ = make_communities()
    clusterer = build_clusterer(ConstantTarget, settings={"batch_size": batch_size})
    with pytest.warns(UserWarning, match="custom class"):
        assert clusterer.fit(features, graph=graph).embedding_.mean() > 0.6


def test_the_constraints_and_batches_apply():
    features, graph, truth = make_communities()
    losses = [
        build_clusterer("amgcn", epochs=1, **weights).fit(features, graph=graph).history_[0]["loss"]
        for weights in ({"theta": 0, "beta": 0}, {"theta": 1, "beta": 0}, {"theta": 0, "beta": 1})
    ]
    assert losses[0] < min(losses[1:])
    batched = build_clusterer("amgcn", settings={"batch_size": 32}).fit(features, graph=graph)
    assert metrics.adjusted_rand_score(truth, batched.labels_) > 0.8


@pytest.mark.parametrize("model", ["amgcn", "auto", "leiden"])
def test_clustering_runs_on_an_accelerator(model, accelerator):
    features, graph, truth = make_communities(separation=4)
    clusters = build_clusterer(model, device=str(accelerator)).fit_predict(features, graph=graph)
    assert metrics.adjusted_rand_score(truth, clusters) > 0.8


def test_the_command_line_clusters_a_section_and_labels_another(cli):
    frame = write_section()
    options = *SECTION_OPTIONS, "--model", "auto", "--clusters", 3
    result = cli(*options, "--label", "domain", "--runs", 2, "--out", "run")
    assert re.search(r"gene\d+, gene\d+", result.out), result.err
    assert "between the first run" in result.out
    clusters = pd.read_csv("run/predictions.csv")["prediction"]
    run = json.loads(Path("run/run.json").read_text())["runs"][0]
    assert run["adjusted_rand_index"] == metrics.adjusted_rand_score(frame["domain"], clusters) == 1

    frame.drop(columns="domain").to_csv("cells.csv", index=False)
    assert cli(*options, "--out", "unlabelled", "--json").json["adjusted_rand_index"] is None
    assert pd.read_csv("unlabelled/predictions.csv")["prediction"].equals(clusters)

    write_section("other.csv", seed=1)
    scored = cli("predict", "run", "--nodes", "other.csv", "--json").json
    assert scored["adjusted_rand_index"] > 0.95
    assert np.mean(np.array(list(scored["predictions"].values()), int) == clusters) > 0.95


def test_a_column_that_equals_the_labels_does_not_change_the_clusters(cli):
    features, _, truth = make_communities(separation=0)
    frame = pd.DataFrame(features).add_prefix("column").assign(copy=truth)
    for name, labels in ("true", truth), ("shuffled", np.random.default_rng(0).permutation(truth)):
        frame.assign(label=labels).to_csv("nodes.csv", index_label="id")
        options = "--task", "clustering", "--clusters", 3, "--model", "kmeans", "--out", name
        assert cli("--nodes", "nodes.csv", *options).status == 0
    np.testing.assert_array_equal(
        np.load("true/embeddings.npy"), np.load("shuffled/embeddings.npy")
    )


def test_compare_includes_both_baselines(cli):
    write_section()
    options = "--label", "domain", "--clusters", 3, "--runs", 2, "--jobs", 1, "--set", "epochs=5"
    document = cli("compare", *SECTION_OPTIONS, *options, "--json").json
    assert document["score"] == "adjusted_rand_index"
    assert set(document["models"]) == {"auto", "amgcn", "kmeans", "leiden"}
    assert document["models"]["auto"]["adjusted_rand_index"] > 0.95
    assert document["models"]["leiden"]["adjusted_rand_index"] < 0.9


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--clusters", 226], "from 2 to 200 for 225 nodes, got 226"),
        (["--clusters", 1], "clusters"),
        (["--model", "gcn"], "amgcn, auto, kmeans, leiden"),
        (["--folds", 3], "--folds"),
        (["-l", 5], "labels_per_class"),
        (["--select", "test"], "never selects"),
    ],
)
def test_mistakes_are_reported(options, expected, cli):
    write_section()
    assert expected in cli(*SECTION_OPTIONS, "--label", "domain", *options).error


@pytest.mark.parametrize("options", [("--clusters", 3), ("--model", "leiden")])
def test_clustering_options_require_the_task(options, cli):
    assert "requires --task clustering" in cli(*options).error


def test_tune_refuses_to_select_by_labels(cli):
    write_section()
    assert "labels" in cli("tune", *SECTION_OPTIONS, "--label", "domain", "--out", "search").error


def test_the_report_is_drawn(tmp_path, monkeypatch):
    from amgcn.artifacts.report import draw_report

    features, graph, truth = make_communities()
    result = build_clusterer("auto").fit(features, truth, graph)._result
    figures = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig",
        lambda figure, path, **options: (figures.append(figure), path.touch()),
    )
    draw_report(tmp_path / "report.png", result.node_results, result.document.to_dict())
    bars = figures[0].axes[0].patches
    assert [bar.get_width() for bar in bars] == list(
        np.bincount(result.node_results.prediction.estimates.argmax(axis=1))
    )


@pytest.mark.filterwarnings("ignore:.*(raw counts|custom class)")
def test_the_guide_draws_the_domains(cli):
    anndata = pytest.importorskip("anndata")
    namespace = {}
    exec(extract_code("docs/clustering.md", "python"), namespace)
    assert Path("domains.png").stat().st_size
    truth = namespace["adata"].obs["domain"]
    assert metrics.adjusted_rand_score(truth, namespace["clusterer"].labels_) > 0.8
    for arguments in extract_commands("docs/clustering.md")[:2]:
        assert cli(*arguments).status == 0
    for directory in "run", "scored":
        obs = anndata.read_h5ad(f"{directory}/results.h5ad").obs
        assert metrics.adjusted_rand_score(obs["domain"], obs["amgcn"]) > 0.8


def test_explanations_follow_the_clusters_and_not_the_labels():
    features, graph, truth = make_communities(count=2, separation=5, size=20)
    labels = np.random.default_rng(0).permutation(truth)
    fitted = build_clusterer("auto", 2).fit(features[:, :4], labels, graph)
    assert set(np.argsort(-fitted.feature_importances_)[:2]) == {0, 1}
    assert fitted.explain(nodes=[0])["effect"].max() > 0
