"""Every name that a config may give as a `_target_`, as `lungdet.NAME`. Each is imported when it is first used."""

from importlib import import_module
from typing import Any

_MODULES = {
    "hosts.wiring": ("read_settings", "locate_weights", "plan_recipe", "describe_parts", "run"),
    "devices": ("choose_device",),
    "pipeline.recipes": ("make_recipe",),
    "pipeline.networks": ("default_feature_extractor", "initialize_network"),
    "cohort.cases": ("training_study", "evaluation_cases", "detection_cases", "label_options"),
    "pipeline.measuring": ("make_measurer",),
    "detector.network": ("RetinaNet",),
    "detector.loss": ("DetectionLoss",),
    "detector.monai_detector": ("use_nan_tolerant_heads", "ATSSMatcher", "HungarianMatcher"),
    "training.augment.pose": ("RandPosed",),
    "training.augment.pasting": ("RandPasteNodulesd",),
    "training.augment.acquisition": ("RandAcquisitiond",),
    "pipeline.transforms": ("PrepareScand", "BoxesToWorldd"),
    "detector.inferer": ("WindowInferer",),
    "cohort.loading": ("ScanDataset", "ScanLoader"),
    "cohort.evaluator": ("DetectionEvaluator",),
    "training.intake": ("Split", "scan_cache"),
    "training.batches": ("PatchDataset",),
    "training.loader": ("PatchLoader",),
    "training.optimizers": ("make_plan", "build_optimizer", "WarmupScheduler"),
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
    "hosts.monai_label": ("MonaiLabelDetector",),
}
PARTS = {name: f"lungdet.{module}" for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in PARTS:
        raise AttributeError(f"module 'lungdet' has no attribute '{name}'")
    return getattr(import_module(PARTS[name]), name)
