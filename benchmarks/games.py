"""The scores of runs with several agents, against players that training never met.

    python benchmarks/games.py [WORD ...] [--inline --jobs 2]

Each run is `covey train ALGORITHM ENV --seed N` with its task's flags. Stop it at any time: the same command
goes on where it was. Words such as `ppo` or `spread` narrow the table down.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pettingzoo
import results

import covey

GAMES = 200
COLUMNS = f"{Path(__file__).parent.parent}/examples/connect_four.py:Columns"
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]

Board = tuple[int, ...]
"""Tic-tac-toe's squares: 1 for the player to move, -1 for the other, 0 for free."""


def after(board: Board, square: int) -> Board:
    return tuple(-1 if place == square else -mark for place, mark in enumerate(board))


def has_lost(board: Board) -> bool:
    return any(all(board[square] == -1 for square in line) for line in LINES)


def free(board: Board) -> list[int]:
    return [] if has_lost(board) else [square for square, mark in enumerate(board) if not mark]


@functools.cache
def minimax(board: Board) -> int:
    return max((-minimax(after(board, square)) for square in free(board)), default=-has_lost(board))


def tictactoe(run: Path) -> dict[str, float]:
    """The exact chance of a loss, against a player that draws evenly among its best moves."""
    policy = covey.load_policy(run)

    @functools.cache
    def on_own_turn(board: Board) -> float:
        if not free(board):
            return has_lost(board)
        marks = np.reshape(board, (3, 3))
        seen = {"observation": np.stack([marks == 1, marks == -1], 2), "action_mask": marks.ravel() == 0}
        return on_their_turn(after(board, int(policy.act(seen))))

    def on_their_turn(board: Board) -> float:
        best = [
            one for one in (after(board, square) for square in free(board)) if minimax(one) == -minimax(board)
        ]
        return statistics.fmean(map(on_own_turn, best)) if best else 0.0

    empty = (0,) * 9
    return {
        "% lost, moving first": 100 * on_own_turn(empty),
        "% lost, moving second": 100 * on_their_turn(empty),
    }


def completes_four(own: np.ndarray, taken: np.ndarray, column: int) -> bool:
    row = 5 - int(taken[:, column].sum())

    def run_from(down: int, right: int) -> int:
        places = ((row + step * down, column + step * right) for step in (1, 2, 3, 4))
        return next(
            n for n, (r, c) in enumerate(places) if n == 3 or not (0 <= r < 6 and 0 <= c < 7 and own[r, c])
        )

    return any(
        run_from(down, right) + run_from(-down, -right) >= 3
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
    )


def tactical_move(seen: dict[str, np.ndarray], generator: np.random.Generator) -> int:
    """Takes an immediate win, else blocks one, and else moves at random."""
    board, legal = seen["observation"], np.flatnonzero(seen["action_mask"])
    for side in (0, 1):
        if urgent := [column for column in legal if completes_four(board[..., side], board.any(2), column)]:
            return generator.choice(urgent)
    return generator.choice(legal)


def connect_four(run: Path) -> dict[str, float]:
    policy, generator, wins = covey.load_policy(run), np.random.default_rng(0), 0
    env = pettingzoo.make("aec", "classic/connect_four-v3")
    for game in range(GAMES):
        env.reset(seed=game)
        for agent in env.agent_iter():
            seen, reward, terminated, _, _ = env.last()
            is_ours = agent == env.possible_agents[game % 2]
            wins += is_ours and reward > 0
            env.step(None if terminated else policy.act(seen) if is_ours else tactical_move(seen, generator))
    against_random = covey.evaluate(policy, episodes=2 * GAMES).outcomes.values()
    return {
        "% won against random play": 100 * sum(own.wins for own in against_random) / (2 * GAMES),
        "% won against a player that takes and blocks wins": 100 * wins / GAMES,
    }


def mean_return(run: Path) -> dict[str, float]:
    return {"Return for each agent": covey.evaluate(run, episodes=2 * GAMES).mean_return}


JUDGES: dict[results.Task, Callable[[Path], dict[str, float]]] = {
    results.Task("ppo", "classic/tictactoe-v3", None, 0): tictactoe,
    results.Task("dqn", "classic/tictactoe-v3", None, 0): tictactoe,
    results.Task("ppo", "classic/connect_four-v3", None, 0): connect_four,
    results.Task(
        "ppo",
        "classic/connect_four-v3",
        None,
        0,
        ("--network", COLUMNS, "--raw-observations", "--steps", "600k"),
        "Connect four by columns",
    ): connect_four,
    results.Task("ppo", "mpe/simple_spread-v4", None, 0): mean_return,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--seeds", type=int, nargs="+", default=results.SEEDS)
    parser.add_argument("--dir", type=Path, default=Path("runs/results/games"), help="for the runs")
    parser.add_argument("--inline", action="store_true", help="without Ray; the scores are the same")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args = parser.parse_args()
    args.dir.mkdir(parents=True, exist_ok=True)
    tasks = [task for task in JUDGES if all(word.lower() in task.name for word in args.words)]
    with ThreadPoolExecutor(args.jobs) as pool:
        train = functools.partial(
            pool.submit, results.measure, root=args.dir, flags=["--inline"] * args.inline
        )
        runs = {task: [train(task, seed) for seed in args.seeds] for task in tasks}
    print(
        "| Algorithm | Environment | Steps | Measure | Scores | Median | Seconds |",
        "| --- " * 7 + "|",
        sep="\n",
    )
    for task, own in runs.items():
        scores = [JUDGES[task](args.dir / f"{task.name}-{seed}") for seed in args.seeds]
        start = [task.algorithm.upper(), task.label or task.env, results.count(own[0].result().steps)]
        seconds = "; ".join(f"{run.result().seconds:.0f}" for run in own)
        for measure in scores[0]:
            values = [score[measure] for score in scores]
            figures = ["; ".join(f"{value:.1f}" for value in values), f"{statistics.median(values):.1f}"]
            print(f"| {' | '.join([*start, measure, *figures, seconds])} |")


if __name__ == "__main__":
    main()
