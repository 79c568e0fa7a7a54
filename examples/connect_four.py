"""A network for PettingZoo's connect four, which judges each column by what surrounds its free square.

Train it with:

    covey train ppo classic/connect_four-v3 --network examples/connect_four.py:Columns --raw-observations
"""

import torch
from torch import nn

ROWS, COLUMNS = 6, 7
REACH = 3
"""How far a line of four extends from one of its squares."""
WINDOW = 2 * REACH + 1


class Columns(nn.Module):
    """All columns share the weights, so a threat that is learned in one place is seen everywhere."""

    def __init__(self, shape: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.judge = nn.Sequential(nn.Linear(3 * WINDOW**2, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU())

    def forward(self, seen: dict[str, torch.Tensor]) -> torch.Tensor:
        stones = seen["observation"].float()  # [batch, row from the top, column, player]
        free = 1 - stones.sum(3, keepdim=True)
        landing = (free.sum((1, 3)).long() - 1).clamp(min=0)
        padded = nn.functional.pad(torch.cat([stones, free], 3), (0, 0, *[REACH] * 4))
        offsets, games = torch.arange(WINDOW), torch.arange(len(stones))[:, None, None, None]
        rows = games * (ROWS + 2 * REACH) + landing[:, :, None, None] + offsets[:, None]
        squares = rows * (COLUMNS + 2 * REACH) + torch.arange(COLUMNS)[:, None, None] + offsets
        windows = padded.reshape(-1, 3).index_select(0, squares.flatten())
        return self.judge(windows.reshape(len(stones), COLUMNS, -1)).flatten(1)
