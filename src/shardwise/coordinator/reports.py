"""The wording of messages about several ranks."""

from collections.abc import Iterable


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def list_positions(positions: Iterable[tuple[int, str]]) -> str:
    """An indented line per rank. In a large job, ranks in the same place share a line."""
    positions = list(positions)
    if len(positions) <= 8:
        return "".join(f"  rank {rank}: {position}\n" for rank, position in positions)
    places: dict[str, list[int]] = {}
    for rank, position in positions:
        places.setdefault(position, []).append(rank)
    return "".join(f"  {name_ranks(ranks)}: {position}\n" for position, ranks in places.items())
