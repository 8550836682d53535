"""Datasets, networks, training and evaluation for vesselseg."""

import vesselseg  # noqa: F401 (switches off the telemetry of dependencies)
