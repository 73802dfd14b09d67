"""A graph classifier that learns a table of how relations compose, and applies it again and again.

Shape letters: B batch, N nodes, K relations. In einsums `l` is the pivot between nodes `i` and `j`.
"""

import math

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from compjax.errors import at_least, require
from compjax.models.graph import Graph
from compjax.models.sites import Site

# The weight of each class where nothing is derived. A rule must grow well beyond it to count.
_FLOOR = 1e-3
_MOST_RELATIONS = 128


class CompositionTable(nn.Module):
    """Maps a graph, as the Edge Transformer takes it, to logits `(B, num_outputs)`.

    Each ordered pair of nodes holds a weight for every relation, and the weights sum to at most 1.
    A round adds, to the given edges, all that the table derives over any pivot:

        held[i,j,r] = given[i,j,r] + Σ held[i,l,a] · held[l,j,b] · table[a,b,r]

    So a pair with no known relation contributes nothing, however many nodes there are, and what
    was derived composes just as what was given. The table starts near zero and is learnt. A
    class's score is its weight on the query's pair, plus a small learnt guess, which also reads
    any edges that join that pair directly.

    Sites: `input` (the given weights), `final` (those of the query's pair) and `output`.

    Attributes:
        num_outputs: Classes.
        edge_labels: Edge labels, the 0 of no edge included.
        edge_names: By label. An edge label and a class of one name are one relation.
        class_names: By class.
        latent: Further relations without a name, for steps that are neither edges nor answers.
        depth: The most rounds. A graph of n nodes gets no more than n − 1.
    """

    num_outputs: int
    edge_labels: int
    edge_names: tuple[str, ...] | None = None
    class_names: tuple[str, ...] | None = None
    latent: int = 4
    depth: int = 12

    def __post_init__(self) -> None:
        at_least("model", self, latent=0, depth=1)
        require(
            len(self.relations) <= _MOST_RELATIONS,
            f"a composition table of {len(self.relations):,} relations would be too large, since "
            f"it grows with their cube; above {_MOST_RELATIONS}, use the preset graphs_edge",
        )
        super().__post_init__()

    @property
    def relations(self) -> list[str]:
        """The names along each axis of the table: edge labels, other classes, latent relations."""
        edges, classes = self._names()
        others = [name for name in classes if name not in edges]
        return [*edges, *others, *(f"(latent {i})" for i in range(self.latent))]

    @nn.compact
    def __call__(self, graph: Graph) -> jax.Array:
        size, real = len(self.relations), graph["real"]
        roots = self.param("kernel", nn.initializers.normal(1 / size), (size**2, size))
        prior = self.param("prior", nn.initializers.zeros, (self.num_outputs,))
        # As a vector it is no weight matrix, so neither γ nor a penalty touches it.
        direct = self.param("direct", nn.initializers.zeros, (size * self.num_outputs,))
        table, (rows, nodes) = jnp.square(roots).reshape((size,) * 3), real.shape

        labels = graph["edges"].reshape(rows, nodes, nodes, -1).astype(int)
        given = jax.nn.one_hot(labels - 1, size, dtype=table.dtype).sum(axis=3)
        given = Site(name="input")(given * (real[:, :, None] & real[:, None])[..., None])
        is_loop = np.eye(nodes, dtype=bool)[None, :, :, None]

        @jax.checkpoint
        def derive(held: jax.Array, done: jax.Array) -> tuple[jax.Array, None]:
            # A sister's brother is a brother, but nobody is his own: a derived loop is not used.
            held_BNNK = jnp.where(is_loop, given, held)
            pairs = jnp.einsum("bilx,bljy->bijxy", held_BNNK, held_BNNK)
            more = given + jnp.einsum("bijxy,xyr->bijr", pairs, table)
            more /= jnp.maximum(1, more.sum(axis=-1, keepdims=True))
            # By each graph's own size, so that padding changes nothing.
            return jnp.where((done < real.sum(axis=1) - 1)[:, None, None, None], more, held), None

        held, _ = jax.lax.scan(derive, given, jnp.arange(min(self.depth, nodes - 1)))
        query = jnp.arange(rows), *graph["query"].T
        classes = np.array([self.relations.index(name) for name in self._names()[1]])
        derived = Site(name="final")(held[query])[:, classes]
        guess = math.log(_FLOOR * self.num_outputs) + jax.nn.log_softmax(prior)[None]
        guess += given[query] @ direct.reshape(size, -1)
        return Site(name="output")(jnp.log(derived + jnp.exp(guess)))

    @nn.nowrap
    def rules(self, params: chex.ArrayTree, least: float = 0.1) -> dict[tuple[str, ...], float]:
        """The table's entries of at least this weight, by `(first, second, their composition)`.

        Args:
            params: The `params` collection, as `run.params(member)` gives it.
            least: The smallest weight. A rule that always holds has about 1.
        """
        names = self.relations
        table = np.square(params["kernel"]).reshape((len(names),) * 3)
        entries = map(tuple, np.argwhere(table >= least))
        return {tuple(names[i] for i in entry): float(table[entry]) for entry in entries}

    @nn.nowrap
    def _names(self) -> tuple[list[str], list[str]]:
        edges = self.edge_names or [f"edge {i}" for i in range(self.edge_labels)]
        classes = self.class_names or [f"class {i}" for i in range(self.num_outputs)]
        require(
            len(edges) >= self.edge_labels and len(classes) >= self.num_outputs,
            "model.edge_names and model.class_names must name every edge label, from 0, and class",
        )
        return list(edges[1 : self.edge_labels]), list(classes[: self.num_outputs])
