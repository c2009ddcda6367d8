"""What the fork server of `autoscaled` imports, beside what a private cluster's does."""

import ray.dashboard.agent
import ray.dashboard.optional_deps  # noqa: F401
from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator

import tests.cluster.autoscaled  # noqa: F401

# Ray Data looks for new nodes only every 20 s.
default_autoscaling_coordinator._AutoscalingCoordinatorActor.TICK_INTERVAL_S = 2
