"""The work of `tallyrt count`, called from Python."""

import io

import pytest

import tallyrt
from tallyrt.streaming.count_config import CountJobConfig
from tallyrt.streaming.count_job import CountJob, CountSummary
from tests.support.fake_counter import FakeCounter, write_image


def test_count_job_writes_rows_to_the_given_stream_and_prints_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "a.png", 2)
    job, stream = CountJob(CountJobConfig(sources=["a.png", "absent.png"], format_name="csv")), io.StringIO()
    assert job.run(FakeCounter(), stream) == CountSummary(result_count=1, error_count=1)
    assert stream.getvalue() == "source,count\na.png,2\n"
    assert capsys.readouterr() == ("", "")


def test_count_job_uses_compact_output_only_for_named_images_on_a_stream(coin_prompt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "a.png", 2)

    def is_compact(sources=("a.png",), **config):
        return CountJob(CountJobConfig(sources=sources, **config)).compact_output

    assert is_compact() and is_compact(prompts={"": coin_prompt}) and is_compact(overlay_directory=tmp_path)
    assert not any(is_compact([source]) for source in (".", "*.png", "a.mp4"))
    assert not is_compact(prompts={"coins": coin_prompt})
    assert not is_compact(regions={"left": tallyrt.Region([[0, 0], [2, 0], [2, 9]])})
    assert not is_compact(output_path=tmp_path / "out.csv")
    assert not is_compact(use_ray=True)


def test_count_job_config_rejects_unknown_format_and_boxes_with_prompts(coin_prompt):
    with pytest.raises(tallyrt.Error, match="unknown format 'xml'; choose from: text"):
        CountJobConfig(sources=["a.png"], format_name="xml")
    with pytest.raises(tallyrt.Error, match="not both"):
        CountJobConfig(sources=["a.png"], boxes=[(0, 0, 9, 9)], prompts={"": coin_prompt})
