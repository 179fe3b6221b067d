"""``ioi play``: serves a local web page for teleoperating a trained model."""

import logging
import socket
import webbrowser
from argparse import ArgumentParser, Namespace

from ablations.cli._flag_types import parse_non_negative_int
from ablations.cli._model_flags import CHECKPOINT_HELP, add_model_flags, load_model
from ablations.console import console
from ioi_lightning.errors import InputError
from ioi_lightning.storage.exports import find_model

_LOOPBACK_ADDRESS = "127.0.0.1"


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi play``."""
    add_flag = parser.add_argument
    add_flag("checkpoint", metavar="CHECKPOINT", help=CHECKPOINT_HELP)
    add_flag(
        "--port",
        type=parse_non_negative_int,
        default=8420,
        help="TCP port on 127.0.0.1; 0 selects a free port (default: %(default)s)",
    )
    add_flag(
        "--scene",
        type=parse_non_negative_int,
        default=0,
        metavar="SEED",
        help="seed of the first scene (default: %(default)s)",
    )
    add_flag("--link", metavar="NAME", help="end-effector link to move (default: the link that carries the gripper)")
    add_flag("--no-browser", action="store_true", help="print the URL without opening a browser")
    add_model_flags(parser)


def run_command(arguments: Namespace) -> None:
    """Serve the page until the process is interrupted."""
    # The checkpoint and the port are validated before the slow imports and model loading.
    find_model(arguments.checkpoint)
    with _open_listener(arguments.port) as listener:
        model = load_model(arguments.checkpoint, arguments)
        from werkzeug.serving import make_server

        from experiments.teleop.app import TeleopApp

        app = TeleopApp(model, arguments.link, arguments.scene)
        port = listener.getsockname()[1]
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server(_LOOPBACK_ADDRESS, port, app, threaded=True, fd=listener.fileno())
        url = f"http://{_LOOPBACK_ADDRESS}:{port}"
        console.print(f"Serving {url} (press Ctrl-C to stop).")
        if not arguments.no_browser:
            webbrowser.open(url)
        server.serve_forever()


def _open_listener(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK_ADDRESS, port))
    except OSError, OverflowError:
        raise InputError(f"Port {port} is in use or not permitted. Pass another --port, or 0 for a free one.") from None
