"""examples/dg_detr.py with its stem and first stage trained too, for comparison. It takes the same flags."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from examples import dg_detr

if __name__ == "__main__":
    dg_detr.FROZEN_LAYERS.clear()
    dg_detr.main()
