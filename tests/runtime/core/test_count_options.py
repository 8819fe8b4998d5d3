import inspect
from dataclasses import FrozenInstanceError, asdict, replace

import pytest

from tallyrt import Counter
from tallyrt.core.count_options import REFINEMENTS, CountOptions
from tallyrt.errors import PromptError


def test_count_options_defaults_match_keyword_arguments_of_count():
    parameters = inspect.signature(Counter.count).parameters.values()
    defaults = {
        parameter.name: parameter.default for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY
    }
    assert defaults == {"prompt": None, **asdict(CountOptions())}


@pytest.mark.parametrize("refine", REFINEMENTS)
@pytest.mark.parametrize("threshold", [None, 1e-9, 1])
def test_count_options_accept_valid_values(refine, threshold):
    options = CountOptions(refine=refine, threshold=threshold)
    assert (options.refine, options.threshold) == (refine, threshold)


@pytest.mark.parametrize("threshold", [0, -0.5, 1.001, float("nan"), float("inf")])
def test_count_options_reject_threshold_out_of_range(threshold):
    with pytest.raises(PromptError, match=f"threshold.*{threshold}"):
        CountOptions(threshold=threshold)


def test_count_options_reject_unknown_refinement():
    with pytest.raises(PromptError, match=r"'fast'.*window, full, none"):
        CountOptions(refine="fast")


def test_count_options_cannot_be_changed_to_invalid_values():
    options = CountOptions()
    with pytest.raises(FrozenInstanceError):
        options.threshold = 2
    with pytest.raises(PromptError, match="threshold"):
        replace(options, threshold=2)
