"""The steps of `TrainingPipeline` for link prediction: from a dataset to a saved run."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from amgcn.artifacts.link_model import LinkModel, LinkScorer
from amgcn.artifacts.link_tables import PairRows
from amgcn.artifacts.saving import add_report, save_directory
from amgcn.data.links.dataset import LinkDataset
from amgcn.data.links.splits import make_link_folds
from amgcn.experiments.pipeline import TrainingPipeline
from amgcn.methods.links.base import LinkMethod
from amgcn.methods.links.candidates import Candidates
from amgcn.tasks.links import LINK_METRICS
from amgcn.training.document import REQUIRED_METRICS, DataSummary, RunDocument, average_scores
from amgcn.training.edits import digest_edits
from amgcn.training.link_experiment import LinkExperiment, LinkRun


@dataclass
class LinkResult:
    """The trained model, and the runs from which it is saved.

    Attributes
    ----------
    experiment : LinkExperiment
    methods : list of LinkMethod
        The first run's, since keeping the best would be a selection on test scores. With folds,
        every fold's, or in a backtest the last.
    model : LinkModel
    test_links : PairRows or None
        The scored test links of the first run, or of all folds.
    document : dict
        The contents of run.json. Finding the candidates adds their summary.
    """

    experiment: LinkExperiment
    methods: list[LinkMethod]
    model: LinkModel
    test_links: PairRows | None
    document: dict[str, Any]

    @cached_property
    def scorer(self) -> LinkScorer:
        """The model, with every link of the dataset as its input."""
        return LinkScorer(self.methods, self.experiment.build_problem(), self.experiment.dataset)

    def find_candidates(self) -> Candidates | None:
        """Return the rows of links.csv, or None if the key `candidates` is 0."""
        if not self.model.settings.candidates:
            return None
        candidates = self.scorer.find_candidates()
        self.document["candidates"] = candidates.summary
        return candidates

    def save(self, directory: Path, on_saved: Callable[[Path], object] = lambda path: None) -> Path:
        """Write the run directory and then its report; see `TrainingResult.save`."""
        candidates = self.find_candidates()

        def write_files(temporary_directory: Path) -> None:
            self.model.save(temporary_directory / "model.pt")
            if candidates:
                rows = PairRows.from_candidates(self.experiment.dataset.ids, candidates)
                rows.save(temporary_directory / "links.csv")
            if self.test_links:
                self.test_links.save(temporary_directory / "test_links.csv")

        directory = save_directory(directory, self.document, write_files)
        on_saved(directory)
        add_report(directory, None, self.document)
        return directory


def train_link_model(pipeline: TrainingPipeline, dataset: LinkDataset) -> LinkResult:
    """Train all runs or folds of `pipeline` on `dataset`."""
    experiment = LinkExperiment(dataset, pipeline.settings, pipeline.device)
    fold_count = pipeline.fold_count
    is_temporal = dataset.times is not None
    splits = dataset.splits * pipeline.run_count
    if fold_count:
        positions = dataset.compute_positions(pipeline.source.split_seed)
        splits = make_link_folds(positions, fold_count, is_temporal)
    runs = []
    for index, split in enumerate(splits):
        title = f"{'fold' if fold_count else 'run'} {index + 1}/{len(splits)}"
        monitor = pipeline.monitor(title) if pipeline.monitor else nullcontext(lambda event: None)
        with monitor as progress:
            fold = (index, fold_count) if fold_count else None
            runs.append(experiment.run(index, split, progress, fold=fold))

    reported_runs = runs if fold_count else runs[:1]
    methods = [run.method for run in (reported_runs[-1:] if is_temporal else reported_runs)]
    return LinkResult(
        experiment,
        methods,
        LinkModel.from_experiment(experiment, methods, pipeline.source.get_overrides()),
        _list_test_links(dataset, reported_runs),
        _build_document(pipeline, experiment, runs),
    )


def _list_test_links(dataset: LinkDataset, runs: list[LinkRun]) -> PairRows | None:
    evaluations = [run.evaluation for run in runs if run.evaluation]
    if not evaluations:
        return None
    sizes = [len(evaluation.links) for evaluation in evaluations]
    return PairRows(
        dataset.ids,
        np.concatenate([evaluation.links for evaluation in evaluations]),
        expit(np.concatenate([evaluation.logits for evaluation in evaluations])),
        {"fold": np.arange(1, len(runs) + 1).repeat(sizes)} if len(runs) > 1 else {},
    )


def _build_document(
    pipeline: TrainingPipeline, experiment: LinkExperiment, runs: list[LinkRun]
) -> dict[str, Any]:
    dataset = experiment.dataset
    settings = experiment.settings
    records = [run.build_record() for run in runs]
    metrics = *REQUIRED_METRICS, *LINK_METRICS, "unweighted_average_precision"
    document = RunDocument(
        model=settings.name,
        task=dataset.task,
        select=settings.select,
        scores=average_scores(metrics, records),
        varied="folds" if pipeline.fold_count else "seeds",
        edits=digest_edits(settings.name, dataset.task),
        settings=settings.to_dict() | {"seed": runs[0].seed},
        data=DataSummary(
            name=dataset.name,
            nodes=dataset.node_count,
            graphs=[edges.name for edges in dataset.context],
            classes=[],
            checksum=experiment.checksum,
            files=dataset.files,
            source=pipeline.source.get_overrides(),
        ),
        device=str(experiment.device),
        runs=records,
    )
    links = {
        "count": len(dataset.links),
        "source_type": dataset.source_type,
        "target_type": dataset.target_type,
        "directed": dataset.directed,
        "split": dataset.get_split_kind(bool(pipeline.fold_count)),
    }
    return document.to_dict() | {"links": links, "negatives": records[0].get("negatives")}
