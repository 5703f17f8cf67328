"""A loss of your own: CORAL (Sun and Saenko, 2016) on DG-FCOS's instances. It takes the flags of dg_fcos.py.

python examples/coral.py --method baseline --coral-weight 0.1    # CORAL alone, on the demo
"""

import sys
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import dg_common as dg
import dg_fcos


class CoralFCOS(dg_fcos.DGFCOS):
    def __init__(self, *args: Any, coral_weight: float, **options: Any) -> None:
        super().__init__(*args, **options)
        self.coral_weight = coral_weight

    def extract(self, images: dg.Images, targets: dg.Targets) -> dg.Features:
        """Whatever is added to `losses` is trained, logged and drawn in the report."""
        images, targets = dg.pad_batch(images, targets, self.detector.transform, self.num_classes)
        features = super().extract(images, targets)
        sample = dg.sample(features, targets.domains, self.num_classes)
        with dg.set_precision(images.device, torch.float32):
            by_domain = [sample.instances[sample.domains == domain] for domain in sample.domains.unique()]
            covariances = torch.stack([instances.flatten(0, 1).T.cov() for instances in by_domain])
            features.losses["coral"] = self.coral_weight * covariances.var(0, correction=0).mean()
        return features


if __name__ == "__main__":
    dg_fcos.main(model_class=CoralFCOS, coral_weight=0.1)
