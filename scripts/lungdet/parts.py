"""Every name that a config may give as a `_target_`, as `lungdet.NAME`. Each is imported when it is first used."""

from importlib import import_module
from typing import Any

_MODULES = {
    "wiring": ("read_settings", "locate_weights", "plan_recipe", "describe_parts", "run"),
    "devices": ("choose_device",),
    "tasks.recipes": ("make_recipe",),
    "tasks.networks": ("default_feature_extractor", "initialize_network"),
    "tasks.cases": ("training_study", "evaluation_cases", "detection_cases", "label_options"),
    "tasks.measuring": ("make_measurer",),
    "model.network": ("RetinaNet",),
    "model.loss": ("DetectionLoss",),
    "model.monai_detector": ("use_nan_tolerant_heads", "ATSSMatcher", "HungarianMatcher"),
    "augment.pose": ("RandPosed",),
    "augment.pasting": ("RandPasteNodulesd",),
    "augment.acquisition": ("RandAcquisitiond",),
    "inference.transforms": ("PrepareScand", "BoxesToWorldd"),
    "inference.inferer": ("WindowInferer",),
    "inference.cohort": ("ScanDataset", "ScanLoader"),
    "inference.evaluator": ("DetectionEvaluator",),
    "training.plan": ("make_plan",),
    "training.intake": ("Split", "scan_cache"),
    "training.batches": ("PatchDataset",),
    "training.loader": ("PatchLoader",),
    "training.optimizers": ("build_optimizer", "WarmupScheduler"),
    "training.trainer": ("DetectionTrainer",),
    "training.handlers.progress": ("ProgressHandler",),
    "training.handlers.skip_step": ("SkipStepHandler",),
    "training.handlers.validation": ("BestWeightsHandler",),
    "training.handlers.mining": ("HardNegativeHandler",),
    "training.handlers.checkpoints": ("CheckpointHandler",),
    "training.handlers.divergence": ("DivergenceHandler",),
    "training.handlers.rollback": ("RollbackHandler",),
    "training.handlers.lost_scans": ("LostScanHandler",),
    "training.second_stage.trainer": ("SecondStageTrainer",),
    "tasks.train_measurement": ("measurement_study", "starting_measurement"),
    "training.measurement.trainer": ("MeasurementTrainer",),
    "monai_label": ("MonaiLabelDetector",),
}
PARTS = {name: f"lungdet.{module}" for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in PARTS:
        raise AttributeError(f"module 'lungdet' has no attribute '{name}'")
    return getattr(import_module(PARTS[name]), name)
