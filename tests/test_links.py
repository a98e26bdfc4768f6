"""Link prediction: its metrics and splits, the isolation of test links, and both interfaces."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.metrics import average_precision_score, roc_auc_score
from test_docs import extract_code, extract_commands

from amgcn import AMGCNClassifier, AMGCNLinkPredictor, InputError
from amgcn.artifacts.saving import add_report
from amgcn.data.links.pairs import PairSet, PairSpace
from amgcn.data.links.splits import compute_positions, make_link_folds
from amgcn.experiments.pipeline import TrainingPipeline
from amgcn.methods.links import auto, embedding, embedding_search, members, sampling
from amgcn.methods.links.candidates import predict_logits
from amgcn.training.link_evaluation import evaluate_links
from amgcn.training.link_experiment import LinkExperiment

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MODELS = "auto", "amgcn", "gae", "adamic-adar", "similarity"
SMALL = {"epochs": 1, "lr": 0.01, "nhid1": 16, "nhid2": 8}
SMALL_FLAGS = [f"--set={key}={value}" for key, value in SMALL.items()]
TABLES = "--nodes", "nodes.csv", "--links", "links.csv", "--task", "link-prediction"
N = 60
RNG = np.random.default_rng(0)
COMMUNITY = np.arange(N) % 4
X = np.eye(8)[COMMUNITY] + 0.2 * RNG.normal(size=(N, 8))
ALL_PAIRS = np.column_stack(np.triu_indices(N, 1))
IS_WITHIN = COMMUNITY[ALL_PAIRS[:, 0]] == COMMUNITY[ALL_PAIRS[:, 1]]
IS_LINK = IS_WITHIN & (RNG.random(len(ALL_PAIRS)) < 0.6)
LINKS = RNG.permutation(ALL_PAIRS[IS_LINK])
MY_MODEL = """
import torch
from torch import nn
from amgcn import SFGCN

class Concatenation(nn.Module):
    def __init__(self, in_size, directed):
        super().__init__()
        self.linear = nn.Linear(2 * in_size, 1)

    def forward(self, source, target):
        return self.linear(torch.cat([source, source * target], dim=1)).squeeze(1)

class Mine(SFGCN):
    link_decoder = Concatenation
"""


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    for module, name, value in (
        (sampling, "MASK_COUNT", 2),
        (auto, "MASK_COUNT", 2),
        (auto, "REFIT_MASK_COUNT", 2),
        (auto, "TREE_LR", 0.3),
        (members, "PERCEPTRON_EPOCHS", 2),
        (members, "STEPS_PER_EPOCH", 8),
        (sampling, "MAX_VALIDATION_NEGATIVES", 1000),
        (embedding, "FULL_BATCH_STEPS", 3),
        (embedding, "MINI_BATCH_STEPS", 1),
    ):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setitem(members.TREE_PARAMETERS, "num_leaves", 4)
    monkeypatch.setattr("amgcn.experiments.links.add_report", lambda *arguments: None)


def get_settings(model):
    return {} if model in ("adamic-adar", "similarity") else SMALL


def write_tables(links=LINKS, features=X, **columns):
    ids = np.array([f"n{index}" for index in range(len(features))])
    pd.DataFrame(features).add_prefix("x").assign(id=ids).to_csv("nodes.csv", index=False)
    table = pd.DataFrame(ids[links], columns=["source", "target"]).assign(**columns)
    table.to_csv("links.csv", index=False)


def write_pairs(pairs):
    pd.DataFrame(pairs, columns=["source", "target"]).to_csv("pairs.csv", index=False)


def read_output(result):
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out))


def test_scores_among_all_pairs_equal_scikit_learns():
    space = PairSpace(range(N), range(N), True)
    truth = (IS_LINK + np.random.default_rng(1).normal(size=len(IS_LINK))).round(1)  # with ties
    matrix = np.zeros((N, N))
    matrix[*ALL_PAIRS.T] = truth
    matrix += matrix.T
    test = LINKS[:30].astype(np.int32)
    known = PairSet.from_pairs(space, LINKS)
    scores = evaluate_links(lambda pairs: matrix[*pairs.T], test, known, 0.25, 10**6).scores

    logits = np.concatenate([matrix[*test.T], truth[~IS_LINK]])
    labels = np.arange(len(logits)) < len(test)
    expected = average_precision_score(labels, logits, sample_weight=np.where(labels, 1, 0.25))
    assert scores["average_precision"] == pytest.approx(expected)
    assert scores["roc_auc"] == pytest.approx(roc_auc_score(labels, logits))
    unweighted = average_precision_score(labels, logits)
    assert scores["unweighted_average_precision"] == pytest.approx(unweighted)
    reciprocals = []
    for link in test:
        for node in link:
            others = truth[~IS_LINK & (node == ALL_PAIRS).any(axis=1)]
            score = matrix[*link]
            reciprocals.append(1 / (1 + (others > score).sum() + (others == score).sum() / 2))
    assert scores["mrr"] == pytest.approx(np.mean(reciprocals))


def test_a_sample_of_non_links_is_corrected_to_the_base_rate():
    space = PairSpace(range(400), range(400, 900), False)
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(400, 900))
    links = np.column_stack([np.arange(400), rng.integers(400, 900, 400)])
    matrix[*links.T] += 2.5
    exact, sampled = (
        evaluate_links(
            lambda pairs: matrix[*pairs.T], links, PairSet.from_pairs(space, links), 1, max_pairs
        ).scores
        for max_pairs in (10**6, 20_000)
    )
    assert (exact["negatives"]["kind"], sampled["negatives"]["kind"]) == ("all", "sample")
    assert sampled["negatives"]["base_rate"] == pytest.approx(1 / 500)
    assert 0.6 < sampled["average_precision"] / exact["average_precision"] < 1.05


def test_folds_keep_both_directions_together_and_a_backtest_trains_on_the_past():
    links = np.concatenate([LINKS, LINKS[:, ::-1]])
    space = PairSpace(range(N), range(N), False)
    positions = compute_positions(links, space, None, np.random.default_rng(0))
    folds = make_link_folds(positions, 4, False)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(len(links)))
    for part in (part for fold in folds for part in fold.get_parts().values()):
        assert set(map(tuple, links[part])) == set(map(tuple, links[part][:, ::-1]))
    times = np.arange(len(links)) // 7
    for fold in make_link_folds(compute_positions(links, space, times, RNG), 3, True):
        assert times[fold.train].max() < times[fold.validation].min()
        assert times[fold.validation].max() < times[fold.test].min()


@pytest.mark.parametrize(
    ("model", "options"),
    [(model, {}) for model in MODELS] + [("auto", {"edge_time": "day", "directed": True})],
)
def test_replacing_the_test_links_changes_no_score(model, options, cli):
    test_count = round(len(LINKS) / 10)
    parts = np.repeat(["train", "test"], [len(LINKS) - test_count, test_count])
    columns = {"day": np.arange(len(LINKS))} if options else {"split": parts}
    scores = []
    for test_links in LINKS[-test_count:], ALL_PAIRS[~IS_WITHIN][:test_count]:
        write_tables(np.concatenate([LINKS[:-test_count], test_links]), **columns)
        overrides = {"nodes": "nodes.csv", "link_table": "links.csv", "task": "link-prediction"}
        overrides |= {"model": model, **options, **get_settings(model)}
        pipeline = TrainingPipeline.from_config(None, overrides)
        experiment = LinkExperiment(pipeline.load_task_data(), pipeline.settings)
        run = experiment.run()
        assert set(map(tuple, run.evaluation.links)) == set(map(tuple, test_links))
        known = np.union1d(run.split.train, run.split.validation)
        problem = experiment.build_problem(known)
        tested = predict_logits([run.method], problem, run.evaluation.links)
        np.testing.assert_allclose(tested, run.evaluation.logits, atol=1e-4)
        scores.append(predict_logits([run.method], problem, ALL_PAIRS))
    assert scores[0].std() > 0
    np.testing.assert_array_equal(*scores)


@pytest.mark.parametrize("model", MODELS)
def test_models_are_at_chance_on_a_random_graph_and_find_communities(model):
    rng = np.random.default_rng(1)
    pairs = np.column_stack(np.triu_indices(120, 1))
    links = pairs[rng.random(len(pairs)) < 0.1]
    predictor = AMGCNLinkPredictor(
        model, settings=get_settings(model), test_fraction=0.4, random_state=0
    )
    scores = predictor.fit(rng.normal(size=(120, 8)), graph=links.T).scores_
    assert scores["roc_auc"] == pytest.approx(0.5, abs=0.06)
    assert scores["average_precision"] == pytest.approx(0.1, abs=0.03)
    assert predictor.set_params(test_fraction=0.2).fit(X, graph=LINKS.T).scores_["roc_auc"] > 0.85


def test_a_context_table_that_repeats_the_links_loses_them(cli):
    write_tables()
    pd.read_csv("links.csv").set_axis(["target", "source"], axis=1).to_csv("copy.csv", index=False)
    overrides = {"nodes": "nodes.csv", "link_table": "links.csv", "edges": ["copy.csv"]}
    dataset = TrainingPipeline.from_config(
        None, overrides | {"task": "link-prediction"}
    ).load_task_data()
    assert (len(dataset.links), len(dataset.context[0].pairs)) == (len(LINKS), 0)


def test_candidates_are_the_best_non_links_of_the_saved_folds(cli):
    write_tables()
    document = cli(*TABLES, *SMALL_FLAGS, "--folds", 2, "--out", "run", "--json").json
    assert document["negatives"]["kind"] == "fold"
    counts = [run["negatives"]["count"] for run in document["runs"]]
    assert sum(counts) == (~IS_LINK).sum()
    assert len(pd.read_csv("run/test_links.csv").drop_duplicates(["source", "target"])) == len(
        LINKS
    )
    non_links = ALL_PAIRS[~IS_LINK]
    write_pairs(np.char.add("n", np.concatenate([non_links, non_links[:, ::-1]]).astype(str)))
    scored = read_output(cli("predict", "run", "--pairs", "pairs.csv"))
    pd.testing.assert_frame_equal(scored[["source", "target"]], pd.read_csv("pairs.csv"))
    np.testing.assert_allclose(*np.split(scored["score"].to_numpy(), 2), rtol=1e-4)
    expected = scored.sort_values("score", ascending=False).groupby("source").head(10)
    candidates = pd.read_csv("run/links.csv")
    assert candidates["rank"].tolist() == list(range(1, 11)) * N
    assert len(candidates.merge(expected, on=["source", "target"])) == 10 * N
    pd.testing.assert_frame_equal(read_output(cli("predict", "run")), candidates)


@pytest.mark.parametrize("model", ["amgcn", "adamic-adar"])
def test_the_search_reports_its_true_recall(model):
    predictor = AMGCNLinkPredictor(model, settings=get_settings(model), random_state=0)
    exact = pd.DataFrame(predictor.fit(X, graph=LINKS.T).predict_links(3))
    predictor.settings = predictor.settings | {"max_pairs": 100}
    candidates = pd.DataFrame(predictor.fit(X, graph=LINKS.T).predict_links(3))
    thresholds = exact.groupby("source")["score"].min()[candidates["source"]].to_numpy()
    recall = (candidates["score"] >= thresholds * (1 - 1e-5)).mean()
    assert predictor.candidate_search_["search"] == "approximate"
    assert predictor.candidate_search_["recall"] == pytest.approx(recall, abs=0.01)
    assert recall > 0.9
    assert len(candidates) == 3 * N


def test_shortlists_find_the_neighbours_in_a_large_embedding(monkeypatch):
    monkeypatch.setattr(embedding_search, "MAX_EXACT_PAIRS", 0)
    monkeypatch.setattr(embedding_search, "MAX_SHORTLIST_PAIRS", 4200 * 1000)
    rng = np.random.default_rng(0)
    features = np.eye(16)[np.arange(4200) % 16] + 0.1 * rng.normal(size=(4200, 16))
    links = np.column_stack([np.arange(4184), np.arange(16, 4200)])
    settings = SMALL | {"batch_size": 64, "epochs": 1}
    predictor = AMGCNLinkPredictor(settings=settings, random_state=0).fit(features, graph=links.T)
    candidates = predictor.predict_links(1)
    assert predictor.candidate_search_["recall"] > 0.5
    assert candidates["source"].tolist() == list(range(4200))
    assert not np.isin(abs(candidates["source"] - candidates["target"]), (0, 16)).any()


def test_the_guide_runs_and_its_model_scores_a_new_drug(cli, monkeypatch):
    monkeypatch.setattr("amgcn.experiments.links.add_report", add_report)
    exec(extract_code("docs/links.md", "python"), {})
    train, *commands = extract_commands("docs/links.md")
    for arguments in [*train, *SMALL_FLAGS], *commands:
        result = cli(*arguments)
        assert result.status == 0, result.err
    assert json.loads(Path("run/run.json").read_text())["roc_auc"] > 0.85
    assert Path("run/report.png").exists()
    assert (
        pd.read_csv("run/links.csv")
        .merge(
            pd.read_csv("treats.csv"), left_on=["source", "target"], right_on=["drug", "disease"]
        )
        .empty
    )
    assert {"neighbor", "similar"} <= set(pd.read_csv("explained/explanations.csv")["kind"])

    treats = pd.read_csv("treats.csv")
    drug = treats["drug"].mode()[0]
    similarity = pd.read_csv("drug_similarity.csv", index_col=0)
    similarity.loc["new"] = similarity.loc[drug]
    similarity.assign(new=similarity[drug]).to_csv("drug_similarity.csv")
    pd.DataFrame({"id": similarity.index}).to_csv("more.csv", index=False)
    ranked = read_output(cli("predict", "run", "--nodes", "drug=more.csv"))
    best = ranked.query("source == 'new' and rank <= 3")["target"]
    assert best.isin(treats["disease"][treats["drug"] == drug]).tolist() == [True] * 3

    for pair, expected in (
        (("drug0", "flu"), "unknown disease id as their target ('flu')"),
        (("drug0", "drug1"), "wrong types"),
    ):
        write_pairs([pair])
        assert expected in cli("predict", "run", "--nodes=drug=more.csv", "--pairs=pairs.csv").error


def test_an_effect_is_the_change_of_the_score_without_that_link():
    pair = ALL_PAIRS[IS_WITHIN & ~IS_LINK][:1]
    predictor = AMGCNLinkPredictor(settings=SMALL, random_state=0).fit(X, graph=LINKS.T)
    rows = predictor.explain(pair, top=2)
    assert {row["kind"] for row in rows} == {"neighbor", "column"}
    row = next(row for row in rows if row["kind"] == "neighbor")
    is_removed = np.isin(LINKS, [int(row["node"]), int(row["name"])]).all(axis=1)
    change = predictor.predict_proba(pair) - predictor.predict_proba(pair, X, LINKS[~is_removed].T)
    assert row["effect"] == pytest.approx(change[0, 1], abs=1e-6)


def test_directed_links_are_scored_in_their_direction():
    levels = np.arange(N) % 3
    links = np.argwhere(
        (levels[:, None] + 1 == levels) & (np.random.default_rng(0).random((N, N)) < 0.3)
    )
    links = np.random.default_rng(0).permutation(links)
    predictor = AMGCNLinkPredictor("auto", settings=SMALL, directed=True, random_state=0)
    predictor.fit(None, graph=sp.csr_array((np.ones(len(links[20:])), links[20:].T), (N, N)))
    assert (
        predictor.decision_function(links[:20]) > predictor.decision_function(links[:20, ::-1])
    ).all()


def test_the_estimator_is_saved_pickled_and_cloned(tmp_path):
    predictor = AMGCNLinkPredictor("auto", settings=SMALL, random_state=0).fit(X, graph=LINKS.T)
    expected = predictor.predict_proba(ALL_PAIRS)
    loaded = AMGCNLinkPredictor.load(predictor.save(tmp_path / "run"))
    np.testing.assert_allclose(loaded.predict_proba(ALL_PAIRS, X, LINKS.T), expected)
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(predictor)).predict_proba(ALL_PAIRS), expected
    )
    assert clone(predictor).get_params() == predictor.get_params()
    with pytest.raises(InputError, match="pass X and graph"):
        loaded.predict_proba(ALL_PAIRS)
    with pytest.raises(InputError, match="unknown node id"):
        predictor.predict_proba([(0, N)])
    with pytest.raises(InputError, match="AMGCNLinkPredictor"):
        AMGCNClassifier.load(tmp_path / "run")


@pytest.mark.parametrize(("model", "batch_size"), [("auto", 0), ("gae", 16), ("mine.py:Mine", 16)])
def test_training_on_the_device_predicts_as_the_cpu_does(model, batch_size, cli, accelerator):
    write_tables()
    Path("mine.py").write_text(MY_MODEL)
    options = "--model", model, "--set", f"batch_size={batch_size}", "--set", "max_pairs=100"
    result = cli(
        *TABLES,
        *SMALL_FLAGS,
        *options,
        "--set=epochs=1",
        "--set=candidates=2",
        "--device",
        accelerator,
        "--out",
        "run",
    )
    assert result.status == 0, result.err
    expected = pd.read_csv("run/links.csv")
    write_pairs(expected[["target", "source"]].to_numpy())  # undirected, for any decoder
    scored = read_output(cli("predict", "run", "--model", model, "--pairs", "pairs.csv"))
    np.testing.assert_allclose(scored["score"], expected["score"], atol=2e-3)


def test_compare_resumes_and_tune_writes_an_ini(cli, monkeypatch):
    monkeypatch.setattr("amgcn.studies.compare._plot_scores", lambda *arguments: None)
    write_tables()
    options = *TABLES, *SMALL_FLAGS, "--runs", 2, "--jobs", 1, "--json"
    models = cli("compare", *options).json["models"]
    assert set(models) == set(MODELS)
    assert all(row["mrr"] > 0.1 and len(set(row["scores"])) == 2 for row in models.values())
    assert "Negatives: all" in Path("comparison/compare.md").read_text("utf-8")
    assert cli("compare", *options).json["trained"] == 0
    search = cli("tune", *TABLES, *SMALL_FLAGS, "--trials", 1, "--out", "tuned", "--json").json
    run = cli("--config", "tuned/best.ini", "--json").json["runs"][0]
    assert run["validation_roc_auc"] == search["best"]["score"]


@pytest.mark.parametrize(
    ("link_count", "options", "expected"),
    [
        (5, [], "too few links"),
        (50, ["--folds", 51], "from 2 to the number of links"),
        (50, ["--model", "gat"], "link prediction requires one of"),
        (50, ["-l", 5], "does not apply to link prediction"),
        (50, ["--select", "test"], "select must be"),
    ],
)
def test_invalid_input_is_an_error(link_count, options, expected, cli):
    write_tables(LINKS[:link_count])
    assert expected in cli(*TABLES, *options).error
