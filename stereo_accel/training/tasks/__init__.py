"""The losses and crops of each architecture."""

from stereo_accel.training.tasks.base import Loss, Task
from stereo_accel.training.tasks.disparity import DisparityTask
from stereo_accel.training.tasks.restoration import EnhancementTask, UpscalingTask

TASKS: dict[str, type[Task]] = {
    "NAFSSR": UpscalingTask,
    "SLEDNet": DisparityTask,
    "PSMNet": DisparityTask,
    "MarsSQE": EnhancementTask,
}

__all__ = ["TASKS", "DisparityTask", "Loss", "Task"]
