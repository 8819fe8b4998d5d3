"""The configuration of a count job, and its validation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tallyrt.core.count_options import CountOptions
from tallyrt.core.prompt import Prompt
from tallyrt.core.regions import Region
from tallyrt.errors import Error, PromptError
from tallyrt.outputs.formats import FORMATS
from tallyrt.outputs.paths import check_overwrite_allowed
from tallyrt.outputs.resumable_file import check_output_path, get_journal_path

from .sources import get_source_key, is_device, is_url


@dataclass(frozen=True, kw_only=True)
class CountJobConfig:
    """What to count, and where to write it. An invalid combination raises `Error`, which names the CLI's flags."""

    sources: Sequence[str]
    """Files, directories, globs, URLs and camera devices."""
    boxes: Sequence[Sequence[float]] | None = None
    """Exemplars (x1, y1, x2, y2) in the first frame of the first file, instead of `prompts`."""
    prompts: Mapping[str, Prompt] = field(default_factory=dict)
    """Prompts by name. A single unnamed prompt has the name ""."""
    options: CountOptions = field(default_factory=CountOptions)
    regions: Mapping[str, Region] = field(default_factory=dict)
    format_name: str = "text"
    """A key of `FORMATS`."""
    output_path: Path | None = None
    resume: bool = False
    overlay_directory: Path | None = None
    prompt_output_path: str | Path | None = None
    """Where to save the prompt that `boxes` define."""
    use_ray: bool = False
    ray_workers: int | None = None
    ray_threads: int | None = None

    def __post_init__(self) -> None:
        if self.format_name not in FORMATS:
            raise Error(f"unknown format {self.format_name!r}; choose from: {', '.join(FORMATS)}")
        if self.boxes and self.prompts:
            raise PromptError("give either boxes or prompts, not both")
        if self.prompt_output_path and not self.boxes:
            raise PromptError("--save-prompt needs at least one --box")
        if self.ray_workers is not None and not self.use_ray:
            raise Error("--workers needs --ray")
        if self.resume and not self.output_path:
            raise Error("--resume needs --out")
        if self.resume and any(is_url(source) or is_device(source) for source in self.sources):
            raise Error("only files can be resumed, and not a camera or a URL")

    def check_output_paths(self) -> None:
        """Raise `Error` if the saved prompt, the output file or its journal would overwrite a file of another kind."""
        check_overwrite_allowed(self.prompt_output_path, _is_prompt_file, "prompt")
        if not self.output_path:
            return
        reserved_keys = map(get_source_key, (self.output_path, get_journal_path(self.output_path)))
        if self.prompt_output_path and get_source_key(self.prompt_output_path) in reserved_keys:
            raise Error(f"--save-prompt names the same file as --out or its journal, {self.prompt_output_path}")
        check_output_path(self.output_path, self.resume)

    def get_output_keys(self) -> set[str]:
        """Return the absolute paths of the output file, its journal and the saved prompt, where they are configured."""
        paths = (self.output_path, self.output_path and get_journal_path(self.output_path), self.prompt_output_path)
        return {get_source_key(path) for path in paths if path}


def _is_prompt_file(path: Path) -> bool:
    try:
        Prompt.load(path)
    except PromptError:
        return False
    return True
