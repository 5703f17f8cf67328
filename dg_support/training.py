"""What a script's main() calls before and after training: the user's data, fine-tuning, the probe and the report."""

from collections.abc import Mapping
from dataclasses import replace

import datasets
import dg_common as dg
import evaluate

from .data import classes, copies
from .data.splits import check_class_flag, filter_unseen, load_any_splits, recover_signatures
from .prediction.predictor import TilingPredictor
from .probe import probe_domains
from .reports.report import write_report
from .sizes import infer_missing_settings

__all__ = ["TilingPredictor", "finish_run", "inherit_settings", "plan_training"]

FINE_TUNING_RATE = 0.3  # times the preset's learning rate
FINE_TUNING_BLEND = 0.5


def inherit_settings(parent: dg.Json, presets: Mapping[str, dg.Json], given: dg.Json) -> dg.Json:
    """Return the defaults for fine-tuning the checkpoint `parent`."""
    dg.check_settings_agree(given, parent["settings"], given.keys() & dg.NETWORK_SETTINGS)
    inherited = {name: parent["settings"][name] for name in (*dg.NETWORK_SETTINGS, "image_size", "crop", "classes")}
    values = dg.select_presets(presets, inherited | given) | inherited | {"fine_tunes": True}
    values["lr"] = float(f"{FINE_TUNING_RATE * values['lr']:g}")
    if not parent["settings"]["flip"]:
        values["flip"] = False
    if given.get("data", "demo") not in dg.PAPER_SETS:
        values |= {"epochs": 1, "epoch_steps": dg.FROM_DATA, "blend": FINE_TUNING_BLEND}
    return values


def plan_training(
    config: dg.Config, weights: dg.InitialWeights
) -> tuple[dg.Config, datasets.Splits, dg.InitialWeights]:
    """Read the data, and complete the settings. Nothing is written yet."""
    inherited_classes = []
    if weights.checkpoint:
        inherited_classes = classes.rename_checkpoint_classes(weights.checkpoint, config.classes)
    splits = load_any_splits(config, inherited_classes)
    if "classes" in config.given and not config.resume:
        check_class_flag(splits)
    if weights.checkpoint and config.fine_tunes and not (config.resume and "trainer" in weights.checkpoint):
        parent = recover_signatures(weights.checkpoint, splits, config.data)
        splits, weights = drop_seen_test_images(splits, config, parent), weights._replace(checkpoint=parent)
    if config.flip is None and (sided := classes.find_sided_classes(splits.classes)):
        dg.log_message(f"Images are not flipped, because class names tell left from right: {', '.join(sided)}")
        config = replace(config, flip=False)
    config, splits = datasets.check_training_data(config, splits)
    config = infer_missing_settings(config, splits.train)

    # A class of the initial weights also matches under the name that --classes gives it.
    renamed = zip(weights.classes, classes.rename_classes(weights.classes, config.classes), strict=True)
    known_keys = set(map(dg.get_class_key, weights.classes))
    weights = weights._replace(
        classes=[old if not new or dg.get_class_key(new) in known_keys else new for old, new in renamed]
    )
    has_new_class = None in dg.match_class_names(splits.classes, weights.classes)
    if has_new_class and "blend" not in config.given and not config.resume:
        config = replace(config, blend=0.0)  # the initial weights would undo half of what a new class learns
    return config, splits, weights


def drop_seen_test_images(splits: datasets.Splits, config: dg.Config, parent: dg.Json) -> datasets.Splits:
    unseen = filter_unseen(splits.test, parent, config.data)
    if splits.test and not unseen:
        raise dg.InputError(f"{config.weights} was trained on every image of the target, so none can test it")
    if seen := set(splits.test).difference(unseen):
        splits.warnings["test images left out, as the initial weights saw them"] = sorted(str(r.path) for r in seen)
    return replace(splits, test=unseen)


def finish_run(checkpointer: dg.Checkpointer, splits: datasets.Splits, results: evaluate.Results) -> None:
    """Add the images' signatures to best.pt and the domain probe to the metrics, and write the report."""
    if dg.get_rank() != 0:
        return
    best = checkpointer.best
    if not best["has_own_signatures"]:
        dg.write_checkpoint(checkpointer.directory / "best.pt", copies.add_signatures(best, splits.train, splits.val))
    checkpointer.trainer.model.detector.load_state_dict(best["detector"])
    results.metrics["probe"], projections = probe_domains(checkpointer.trainer, splits, checkpointer.config)
    if probe := results.metrics["probe"]:
        accuracies = f"{probe['image']:.2f} from map points and {probe['instance']:.2f} from instances"
        dg.log_message(f"Accuracy of a linear probe for the domain: {accuracies} (chance {probe['chance']:.2f}).")
        if probe["views"] < evaluate.MIN_IMAGES:
            dg.log_message(f"It comes from only {probe['views']} images a domain, which is too few to be reliable.")
    write_report(checkpointer.directory, best, splits, results, checkpointer.log.epochs, projections)
