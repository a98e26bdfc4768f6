"""`EmbeddingMethod`: an encoder of nodes and a decoder of pairs, trained on hidden links."""

import math
from functools import partial
from typing import Any, ClassVar, cast, override

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from amgcn.data.graphs import build_adjacency
from amgcn.kernels.adam import Adam
from amgcn.kernels.sampling import FanoutLimit
from amgcn.methods.base import ALL_ROWS, MiniBatchMethod, ProgressCallback, Target
from amgcn.methods.links.base import LinkMethod, Proposer
from amgcn.methods.links.decoding import LinkBatch, PairScorer
from amgcn.methods.links.embedding_search import search_embedding
from amgcn.methods.links.problem import LinkProblem
from amgcn.methods.links.sampling import Supervision
from amgcn.optimization.divergence import build_divergence_error
from amgcn.optimization.early_stopping import EarlyStopping
from amgcn.optimization.loop import TrainingLoop
from amgcn.runtime.arrays import Index
from amgcn.runtime.errors import InputError
from amgcn.runtime.memory import require_memory
from amgcn.runtime.scratch import iterate_slices, release_pages
from amgcn.tasks.links import SELECTION_METRICS, ScoredPairs

MIN_BATCHED_NODE_COUNT = 30_000
AUTO_BATCH_SIZE = 512  # links
MAX_FULL_BATCH_LINKS = 4096
FULL_BATCH_STEPS = 10  # in an epoch
MINI_BATCH_STEPS = 30
NEGATIVE_BLOCK_SIZE = 256  # The non-links of a step are the pairs of this many sources and targets.
VALIDATION_BLOCK_SIZE = 600
MAX_VALIDATION_LINKS = 2000
NODE_BLOCK_SIZE = 4096
PAIR_BLOCK_SIZE = 2**14


class EmbeddingMethod(LinkMethod):
    """A model that scores a pair from the embeddings of its two nodes.

    An encoder is bound to one graph, so each graph gets its own, and all share `network`'s weights.
    """

    #: A `MiniBatchMethod` with a `PairScorer` as its `scorer`, whose labels are a `LinkBatch`.
    encoder_class: ClassVar[Any]
    recall_budget = 3 * 10**7

    def __init__(self, problem: LinkProblem) -> None:
        super().__init__(problem)
        self.batch_size = self.settings.batch_size
        is_automatic = self.batch_size == "auto"
        if is_automatic:
            self.batch_size = AUTO_BATCH_SIZE if problem.node_count >= MIN_BATCHED_NODE_COUNT else 0
        if not self.batch_size:
            float_count = self.encoder_class.estimate_memory(problem)
            require_memory(4 * float_count, self.settings.name, "lower nhid1 or set batch_size")
        encoder = self.encoder_class(problem).to(problem.device)
        if self.batch_size and encoder.hop_count is None:
            if not is_automatic:
                raise InputError(
                    f"{self.settings.name} needs the whole graph for each node's output, "
                    f"so batch_size must be 0, got {self.batch_size}",
                    parameter="batch_size",
                    value=self.batch_size,
                )
            self.batch_size = 0
        self.network = nn.ModuleDict(dict(encoder.named_children()))

    @property
    def scorer(self) -> PairScorer:
        """The decoder, in evaluation mode."""
        return cast(PairScorer, self.network["scorer"]).eval()

    def bind_encoder(self, problem: LinkProblem) -> MiniBatchMethod:
        """Return an encoder on the graphs of `problem`, whose parameters are those of `network`."""
        encoder = self.encoder_class(problem).to(problem.device)
        encoder.load_state_dict(self.network.state_dict(keep_vars=True), assign=True)
        return encoder

    @override
    def fit_members(self, supervision: Supervision, progress: ProgressCallback) -> None:
        settings = self.settings
        problem = supervision.problem
        rng = supervision.rng
        encoders = [self.bind_encoder(mask.problem) for mask in supervision.masks]
        optimiser = Adam(self.network.parameters(), settings.lr, settings.weight_decay)
        validate_weights = self._build_validator(supervision)

        def train_step(step: int) -> Tensor:
            encoder = encoders[step % len(encoders)].train()
            links = supervision.masks[step % len(encoders)].links
            size = min(len(links), self.batch_size or MAX_FULL_BATCH_LINKS)
            links = links[rng.choice(len(links), size, replace=False)]
            nodes, batch = self._draw_batch(problem, links, [problem.outgoing], rng)
            target = Target(ALL_ROWS, cast(Tensor, batch), problem.task, links)
            if nodes is None:
                loss, _ = encoder.loss(encoder.shared(), target)
            else:
                fanout = FanoutLimit(settings.neighbours, int(rng.integers(2**62)))
                loss, _ = encoder.compute_batch_loss(nodes, fanout, target)
            loss.backward()
            optimiser.step()
            return loss.detach()

        def train_epoch(epoch: int) -> float:
            step_count = MINI_BATCH_STEPS if self.batch_size else FULL_BATCH_STEPS
            steps = range(epoch * step_count, (epoch + 1) * step_count)
            return torch.stack([train_step(step) for step in steps]).mean().item()

        def validate_epoch(epoch: int, loss: float) -> float:
            scored = validate_weights()
            if not math.isfinite(loss + scored.positives.sum()):
                raise build_divergence_error(settings, epoch, is_loss_finite=True)
            scores = {name: scored.compute_metric(name) for name in SELECTION_METRICS}
            record = {f"validation_{name}": score for name, score in scores.items()}
            self.history.append({"epoch": epoch, "loss": loss, **record})
            return scores[settings.metric] or 0

        def finish_epoch() -> None:
            if not (is_validated and loop.early_stopping.stall_count):
                self.best_epoch = loop.epoch - 1
            progress(self.history[-1])

        is_validated = settings.select == "validation"
        # An epoch of mini-batches has more steps, so the patience is shorter.
        patience = math.ceil(settings.patience / 3) if self.batch_size else settings.patience
        loop = TrainingLoop(
            self.network,
            optimiser,
            settings.epochs,
            settings.lr,
            EarlyStopping(patience if is_validated else 0),
            lr_schedule=lambda epoch: 1 - epoch / settings.epochs,
            plateau_decay=(lambda stall_count: 0.4) if self.batch_size and is_validated else None,
            restore_best=is_validated,
        )
        loop.run_epochs(train_epoch, validate_epoch, finish_epoch)
        release_pages()

    def _build_validator(self, supervision: Supervision) -> Any:
        """Return a function that scores fixed validation pairs with the current weights."""
        problem, links = supervision.validation
        held_out = build_adjacency(links, problem.node_count, directed=problem.space.is_directed)
        links = supervision.rng.permutation(links)[:MAX_VALIDATION_LINKS]
        nodes, batch = self._draw_batch(
            problem, links, [problem.outgoing, held_out], supervision.rng, VALIDATION_BLOCK_SIZE
        )
        encoder = self.bind_encoder(problem)
        odds = supervision.base_rate / (1 - supervision.base_rate)

        @torch.no_grad()
        def score_pairs() -> ScoredPairs:
            release_pages()  # Training and validation read P X of different graphs.
            logits = self.scorer.score_batch(self._embed_nodes(encoder, nodes), batch)
            release_pages()
            positives, negatives = (values.cpu().numpy() for values in logits)
            return ScoredPairs(positives, negatives, len(positives) / odds / max(len(negatives), 1))

        return score_pairs

    def _draw_batch(
        self,
        problem: LinkProblem,
        links: Index,
        known_links: list[sp.csr_array],
        rng: np.random.Generator,
        block_size: int = NEGATIVE_BLOCK_SIZE,
    ) -> tuple[Index | None, LinkBatch]:
        """Return the nodes to embed (None is all), and `links` with non-links among them."""
        sources = problem.space.sample_sources(block_size, rng)
        targets = problem.space.sample_targets(block_size, rng)
        is_negative = sources[:, None] != targets
        for graph in known_links:
            is_negative[graph[sources][:, targets].nonzero()] = False
        arrays = [links, sources, targets]
        nodes = None
        if self.batch_size:
            nodes = np.unique(np.concatenate(arrays, axis=None))
            arrays = [nodes.searchsorted(array) for array in arrays]
        tensors = (
            torch.as_tensor(array, device=problem.device) for array in [*arrays, is_negative]
        )
        return nodes, LinkBatch(*tensors)

    @torch.no_grad()
    def _embed_nodes(self, encoder: MiniBatchMethod, nodes: Index | None) -> Tensor:
        """Return the exact embedding of `nodes`, or of all nodes if that is None."""
        encoder.eval()
        node_count = encoder.problem.node_count
        rows = np.arange(node_count) if nodes is None else nodes
        blocks = list(iterate_slices(len(rows), NODE_BLOCK_SIZE))
        # Blocks whose neighbourhoods overlap widely cost more than one pass over all nodes.
        if (
            not self.batch_size
            or encoder.estimate_receptive_field(NODE_BLOCK_SIZE) * len(blocks) >= node_count
        ):
            embedding = encoder(encoder.shared(), ALL_ROWS).embedding
            return embedding if nodes is None else embedding[torch.as_tensor(nodes)]
        predict_nodes = encoder.build_predictor(all_nodes=nodes is None)
        embedding = torch.empty(len(rows), self.scorer.in_size, device=encoder.problem.device)
        for block in blocks:
            embedding[block] = predict_nodes(rows[block]).embedding
        return embedding

    def get_embedding(self, problem: LinkProblem) -> Tensor:
        """Return the embedding of every node of `problem`, which caches it."""

        def compute_embedding() -> Tensor:
            embedding = self._embed_nodes(self.bind_encoder(problem), None)
            release_pages()
            return embedding

        return problem.get_or_compute((self, "embedding"), compute_embedding)

    @override
    @torch.no_grad()
    def compute_member_scores(self, problem: LinkProblem, pairs: Index) -> NDArray:
        embedding = self.get_embedding(problem)
        scorer = self.scorer
        scores = np.empty((len(pairs), 1), np.float32)
        for block in iterate_slices(len(pairs), PAIR_BLOCK_SIZE):
            ends = torch.as_tensor(pairs[block].T.copy(), device=problem.device)
            logits = scorer.score_pairs(*(embedding.index_select(0, nodes) for nodes in ends))
            scores[block, 0] = logits.cpu().numpy()
        return scores

    @override
    def build_proposer(self, problem: LinkProblem, count: int) -> Proposer:
        targets = search_embedding(self.scorer, self.get_embedding(problem), problem, count)
        return partial(_select_proposals, targets, problem.space.sources.start)


def _select_proposals(targets: NDArray, first_source: int, sources: Index) -> Index:
    """Return the pairs of `sources` with their rows of `targets`."""
    rows = targets[sources - first_source]
    return np.column_stack([sources.repeat(rows.shape[1]), rows.ravel()])
