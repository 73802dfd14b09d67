import numpy as np
import pytest

from compjax.tasks.relations import relations_task


def chains(split):
    """Each row's relations, found by walking from one end of the query to the other."""
    for edges, (node, end) in zip(split[0]["edges"], split[0]["query"], strict=True):
        chain = []
        while node != end:
            ((following,),) = edges[node].nonzero()
            chain.append(edges[node, following] - 1)
            node = following
        yield tuple(chain)


@pytest.mark.parametrize("sides", [3, 4])
def test_labels_are_composed_permutations_and_id_is_unseen(sides):
    task = relations_task(sides=sides, rows_per_hop=300, test_rows_per_hop=20)
    corners = np.arange(sides)
    moves = [((r + sign * corners) % sides).tolist() for sign in (1, -1) for r in range(sides)]
    found = {name: list(chains(split)) for name, split in task.splits.items()}
    for name, (graph, labels, hops) in task.splits.items():
        assert hops.tolist() == [len(chain) for chain in found[name]]
        assert (graph["real"].sum(axis=1) - 1).tolist() == [len(chain) for chain in found[name]]
        for chain, label in zip(found[name], labels, strict=True):
            image = corners
            for relation in chain:
                image = np.take(moves[relation], image)
            assert image.tolist() == moves[label]
    lengths = {name: {len(chain) for chain in found[name]} for name in found}
    assert lengths == {"train": {1, 2, 3, 4}, "id": {4}, "ood": set(range(5, 11))}
    assert not set(found["id"]) & set(found["train"])


def test_accuracy_is_reported_by_length():
    task = relations_task(test_hops=6, rows_per_hop=1, test_rows_per_hop=4)
    right = {"accuracy": np.array([1, 1, 1, 0, 1, 0, 0, 0])}
    assert task.summarize(right, task.splits["ood"]) == {"accuracy_k5": 0.75, "accuracy_k6": 0.25}
    assert task.summarize(right, task.splits["id"]) == {}
