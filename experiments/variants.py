"""Two things that the authors' code does and their equations do not, as experiments. It takes the flags of dg_fcos.py.

python experiments/variants.py --as-written --variant bounded        # their GRL of 0.1, and a sigmoid on every logit
python experiments/variants.py --method baseline --variant two-steps  # their second optimiser step, without DG
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import dg_common as dg
import dg_fcos

AUTHORS_GRL_SCALE = 0.1


class VariantFCOS(dg_fcos.DGFCOS):
    def __init__(self, *args: Any, variant: str, **options: Any) -> None:
        super().__init__(*args, **options)
        dg.check_choice("--variant", variant, ["bounded", "two-steps"])
        self.variant = variant
        heads: list[Any] = [self.image_discriminator, self.instance_discriminator]
        for head in [*heads, *self.erc_classifiers, *self.cel_classifiers] if variant == "bounded" else []:
            head.append(nn.Sigmoid())

    def extract(self, images: dg.Images, targets: dg.Targets) -> dg.Features:
        features = super().extract(images, targets)
        if self.variant != "bounded":
            return features
        return features._replace(
            image_map=dg.scale_gradient(features.image_map, AUTHORS_GRL_SCALE),
            instances=dg.scale_gradient(features.instances, AUTHORS_GRL_SCALE),
        )


def replay_momentum(optimizer: Optimizer, *_: object) -> None:
    """After a step, take a second one with zero gradients, as a second loss that is negligible would."""
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if isinstance(optimizer, AdamW) and not getattr(optimizer, "is_replaying", False):
        for gradient in gradients:
            gradient.zero_()
        vars(optimizer)["is_replaying"] = True
        optimizer.step()
        vars(optimizer)["is_replaying"] = False


def main(argv: list[str]) -> None:
    with ExitStack() as stack:
        if "two-steps" in argv:
            stack.enter_context(register_optimizer_step_post_hook(replay_momentum))
        dg_fcos.main(argv, VariantFCOS, variant="bounded")


if __name__ == "__main__":
    main(sys.argv[1:])
