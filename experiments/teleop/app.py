"""The WSGI application of ``ioi play``. The page requests each frame, so a session advances only on a request."""

import base64
import io
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field
from werkzeug.exceptions import HTTPException, NotFound
from werkzeug.wrappers import Request, Response

from experiments.teleop.controller import COMMAND_AXES, EndEffectorController
from experiments.teleop.session import TeleopSession
from ioi_lightning.config.base import StrictModel
from ioi_lightning.env.backends import WorldModelBackend
from ioi_lightning.errors import InputError
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.storage.records import FrozenModel

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_MIME_TYPE_BY_PATH = {"/": "text/html", "/page.js": "text/javascript", "/page.css": "text/css"}
_MAX_SESSIONS = 32
_MAX_REQUEST_BYTES = 1000


class FrameRequest(StrictModel):
    """The JSON body of ``POST /frame``. The first three fields identify the session."""

    tab_id: str
    scene: int | None = Field(default=None, ge=0)
    """The seed of the scene. None selects ``--scene``."""
    reset_count: int = 0
    """The number of times that the tab has reset this scene."""
    command: tuple[Literal[-1, 0, 1], ...] | None = Field(
        default=None, min_length=len(COMMAND_AXES), max_length=len(COMMAND_AXES)
    )
    """One value for each of ``COMMAND_AXES``. None returns the current frame without advancing."""


class FrameResponse(FrozenModel):
    """The JSON response to ``POST /frame``. Images are PNG data URLs."""

    scene: int
    instruction: str
    frame_index: int
    chunk_length: int
    position_cm: list[int]
    """The end effector's x, y and z in the world frame."""
    gripper_opening: float | None
    limit_messages: list[str]
    predicted_frame: str
    true_frame: str | None
    image_controls: dict[str, str]
    vector_controls: dict[str, list[float]]


class _LoopbackRequest(Request):
    # Validating the Host header prevents DNS rebinding.
    trusted_hosts = ["127.0.0.1", "localhost"]  # noqa: RUF012
    max_content_length = _MAX_REQUEST_BYTES


class TeleopApp:
    """Serves the page and its frames. Each browser tab has its own sessions, which share one LRU cache.

    Args:
        link: The end-effector link, as in ``EndEffectorController``.
        default_scene: The scene seed for a URL that has none.
    """

    def __init__(self, model: WorldModel, link: str | None, default_scene: int) -> None:
        self._backend = WorldModelBackend(model)
        self._controller = EndEffectorController(model.rig, link)
        self._default_scene = default_scene
        self._get_session = lru_cache(_MAX_SESSIONS)(
            lambda tab_id, scene, reset_count: TeleopSession(self._backend, self._controller, scene)
        )
        # One worker thread serializes access to the model and the sessions.
        self._executor = ThreadPoolExecutor(1)
        # A warm-up step triggers JIT compilation, and raises any InputError before the server starts.
        self._executor.submit(self._compute_frame, FrameRequest(tab_id="", command=(0, 0, 1, 0, 0))).result()

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        """Handle one WSGI request. An ``InputError`` becomes status 400, with its message as the body."""
        try:
            return self._dispatch_request(_LoopbackRequest(environ))(environ, start_response)
        except HTTPException as error:
            return error(environ, start_response)
        except InputError as error:
            return Response(str(error), 400)(environ, start_response)

    def _dispatch_request(self, request: Request) -> Response:
        # Reading request.host validates it against trusted_hosts, so it must come first.
        if request.host and request.path in _MIME_TYPE_BY_PATH:
            path = _STATIC_DIRECTORY / (request.path.lstrip("/") or "page.html")
            return Response(path.read_bytes(), mimetype=_MIME_TYPE_BY_PATH[request.path])
        if request.path != "/frame":
            raise NotFound
        # get_json requires application/json, which browsers do not send cross-origin without CORS approval.
        frame_request = FrameRequest.parse(request.get_json(), "The URL")
        frame_response = self._executor.submit(self._compute_frame, frame_request).result()
        return Response(frame_response.model_dump_json(), mimetype="application/json")

    def _compute_frame(self, request: FrameRequest) -> FrameResponse:
        scene = self._default_scene if request.scene is None else request.scene
        session = self._get_session(request.tab_id, scene, request.reset_count)
        if request.command:
            session.step(np.array(request.command))
        state = session.state
        position = self._controller.compute_pose(state.joints)[:3, 3]
        return FrameResponse(
            scene=scene,
            instruction=session.instruction,
            frame_index=state.frame_index,
            chunk_length=self._backend.data.future,
            position_cm=[round(100 * coordinate) for coordinate in position],
            gripper_opening=self._controller.compute_gripper_opening(state.joints),
            limit_messages=state.limit_messages,
            predicted_frame=_encode_data_url(state.predicted_frame),
            true_frame=None if state.true_frame is None else _encode_data_url(state.true_frame),
            image_controls={name: _encode_data_url(value) for name, value in state.controls.items() if value.ndim == 3},
            vector_controls={name: value.tolist() for name, value in state.controls.items() if value.ndim == 1},
        )


def _encode_data_url(image: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
