"""The properties that tell what a counter supports, and their agreement with `validate_options`."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from tallyrt.core.bundle import Bundle
from tallyrt.core.count_options import CountOptions
from tallyrt.counters.geco.counter import GeCoCounter
from tallyrt.errors import PromptError
from tallyrt_training.geco.config import PRESETS


def get_capabilities(counter):
    return counter.supports_exemplars, counter.supports_zero_shot, counter.produces_density


def test_default_geco_supports_exemplars_and_zero_shot(counter):
    assert get_capabilities(counter) == (True, True, False)


def test_gaunet_supports_only_density(crowd_counter):
    assert get_capabilities(crowd_counter) == (False, False, True)


@pytest.mark.parametrize(
    ("stages", "supports_exemplars", "supports_zero_shot"),
    [(["prototypes"], True, False), (["zero_shot"], False, True), (["prototypes", "zero_shot"], True, True)],
)
def test_geco_capabilities_follow_bundle_stages(stages, supports_exemplars, supports_zero_shot):
    counter = GeCoCounter(Bundle(None, "geco-h", "", PRESETS["geco-h"].settings, dict.fromkeys(stages), {}), Mock())
    assert get_capabilities(counter) == (supports_exemplars, supports_zero_shot, False)
    for has_exemplars, is_supported in ((True, supports_exemplars), (False, supports_zero_shot)):
        with nullcontext() if is_supported else pytest.raises(PromptError):
            counter.validate_options(CountOptions(), has_exemplars)
