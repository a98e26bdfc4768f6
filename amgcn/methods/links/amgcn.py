"""AM-GCN for link prediction: the embedding of `SFGCN`, scored by `LinkDecoder`."""

from functools import cache
from typing import Any, ClassVar, cast, override

from torch import Tensor

from amgcn import models
from amgcn.methods.amgcn import AmGcn
from amgcn.methods.base import Target
from amgcn.methods.links.base import LINK_KEYS
from amgcn.methods.links.decoding import LinkBatch, PairScorer
from amgcn.methods.links.embedding import EmbeddingMethod
from amgcn.methods.links.problem import LinkProblem
from amgcn.runtime.errors import InputError
from amgcn.settings.keys import PROTOCOL_KEYS
from amgcn.settings.kinds import Key


class AmGcnEncoder(AmGcn):
    """A mixin that trains either implementation of AM-GCN through `LinkDecoder`.

    The `labels` of its targets are a `LinkBatch`. The model's own classifier is unused.
    """

    def __init__(self, problem: LinkProblem) -> None:
        super().__init__(problem)
        self.uses_unlabelled_nodes = False
        decoder_class = getattr(self.model_class, "link_decoder", None)
        decoder_class = decoder_class or getattr(models, "LinkDecoder", None)
        if decoder_class is None:
            raise InputError(
                "link prediction requires LinkDecoder, which this models.py lacks; "
                "copy the class from this release's file"
            )
        width = getattr(self.model, "embedding_size", self.settings.nhid2)
        decoder = decoder_class(width, problem.space.is_directed)
        self.scorer = PairScorer(decoder, width, problem.space.is_symmetric)
        self.training_node_count = problem.node_count

    @override
    def _compute_task_loss(self, outputs: Any, output: Tensor, target: Target) -> Tensor:
        embedding = outputs[-1]
        if embedding.shape[1] != self.scorer.in_size:
            raise InputError(
                f"{self.settings.name}: the embedding has {embedding.shape[1]} columns, but the "
                f"decoder expects {self.scorer.in_size}; set the model's attribute embedding_size"
            )
        decoder: Any = self.scorer.decoder
        logits = self.scorer.score_batch(embedding, cast(LinkBatch, target.labels))
        if hasattr(decoder, "compute_loss"):
            return decoder.compute_loss(*logits)
        return models.LinkDecoder.compute_loss(decoder, *logits)


class AmGcnLinks(EmbeddingMethod):
    """The base of the classes that `build_link_class` derives."""

    title = "AM-GCN"
    space = AmGcn.space | {"weight_decay": (1e-6, 1e-3), "dropout": [0.0, 0.2, 0.5]}
    encoder_class: ClassVar[type[AmGcnEncoder]]
    model_class: ClassVar[Any]

    @classmethod
    @override
    def get_keys(cls) -> dict[str, Key]:
        keys = cls.encoder_class.get_keys()
        return LINK_KEYS | {
            name: key for name, key in keys.items() if key is not PROTOCOL_KEYS.get(name)
        }

    @classmethod
    @override
    def list_modules(cls) -> list[str]:
        return [*super().list_modules(), *cls.encoder_class.list_modules()]


@cache
def build_link_class(implementation: type[AmGcn]) -> type[AmGcnLinks]:
    """Return the link predictor whose forward pass is that of `implementation`."""
    name = implementation.__name__
    encoder_class = type(name, (AmGcnEncoder, implementation), {})
    attributes = {"encoder_class": encoder_class, "model_class": implementation.model_class}
    return type(name, (AmGcnLinks,), attributes)
