"""The conformance kit: what every adapter, explainer, editor and family must guarantee."""

from glasswork.testing._checks import (
    check_adapter,
    check_editor,
    check_explainer,
    check_family,
    example,
)
from glasswork.testing._observe import ConformanceError, assert_same, stray_tensors, untouched

__all__ = [
    "ConformanceError",
    "assert_same",
    "check_adapter",
    "check_editor",
    "check_explainer",
    "check_family",
    "example",
    "stray_tensors",
    "untouched",
]
