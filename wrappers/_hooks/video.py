"""GIF and MP4 files of episodes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from vecenv._lazy import require
from vecenv.wrappers._hooks.episode import Episode, EpisodeHook

_ENCODINGS: dict[str, dict[str, Any]] = {
    ".mp4": {"macro_block_size": 2},
    # A palette for each frame: one for the whole file would keep every frame in memory until the end.
    ".gif": {
        "codec": "gif",
        "pix_fmt_out": "pal8",
        "quality": None,
        "macro_block_size": 1,
        "output_params": ["-vf", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"],
    },
}


class VideoWriter:
    """Streams frames to ffmpeg, so that memory does not grow with the length of the video."""

    def __init__(self, path: Path, fps: float) -> None:
        if path.suffix.lower() not in _ENCODINGS:
            raise ValueError(f"{path} must end in .gif or .mp4.")
        self._ffmpeg = require("imageio_ffmpeg", "video", "Writing a video")
        self._path, self._fps = path, fps
        self._frames: Any = None

    def add(self, frame: object) -> None:
        """Append one RGB frame."""
        if not isinstance(frame, np.ndarray) or frame.ndim != 3 or frame.shape[2] != 3:
            raise ValueError(
                "render() did not return an RGB image. Create the environment with render_mode='rgb_array'."
            )
        if self._frames is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()  # an error here names the path; ffmpeg's would be a broken pipe
            options = _ENCODINGS[self._path.suffix.lower()]
            size = frame.shape[1], frame.shape[0]
            self._frames = self._ffmpeg.write_frames(
                str(self._path), size, fps=self._fps, ffmpeg_log_level="error", **options
            )
            self._frames.send(None)
        self._frames.send(np.ascontiguousarray(frame, np.uint8))

    def close(self) -> None:
        """Finish the file."""
        if self._frames is not None:
            self._frames.close()


class RecordEpisodes(EpisodeHook):
    """Writes `videos/{train|eval}-env{index}-episode{number}-{id}.{format}` in the log folder.

    :param when: record every so many episodes of each environment, or those for which `when(episode)` is true.
    :param format: "gif" or "mp4".
    :param fps: the default is the environment's `render_fps`.
    """

    beside_env = True

    _SAVED_AS: ClassVar[dict[str, str | None]] = dict.fromkeys(["_when", "_format", "_fps", "_writer", "_path"])

    def __init__(
        self, when: int | Callable[[Episode], bool] = 1, *, format: str = "mp4", fps: float | None = None
    ) -> None:
        if f".{format}" not in _ENCODINGS:
            raise ValueError(f'format must be "gif" or "mp4", not {format!r}.')
        if not callable(when) and when < 1:
            raise ValueError(f"when must be a positive integer or a function, not {when!r}.")
        require("imageio_ffmpeg", "video", "RecordEpisodes")
        self._when, self._format, self._fps = when, format, fps
        self._writer: VideoWriter | None = None

    def on_episode_start(self, episode: Episode) -> None:
        if episode.log_dir is None or episode.env is None:
            raise ValueError("RecordEpisodes has nowhere to write. Pass log_dir to VecEpisodeHooks.")
        if self._when(episode) if callable(self._when) else episode.number % self._when == 0:
            phase = "eval" if episode.in_evaluation else "train"
            name = f"{phase}-env{episode.env_index}-episode{episode.number}-{episode.episode_id}.{self._format}"
            self._path = episode.log_dir / "videos" / name
            self._writer = VideoWriter(self._path, self._fps or episode.env.metadata.get("render_fps", 30))
            self.on_episode_step(episode)

    def on_episode_step(self, episode: Episode) -> None:
        if self._writer and episode.env:
            self._writer.add(episode.env.render())

    def on_episode_end(self, episode: Episode) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()
            if episode.length == 0 and os.path.exists(self._path):
                os.remove(self._path)  # the automatic reset began it, and nobody played it
