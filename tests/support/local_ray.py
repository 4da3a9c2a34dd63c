"""`serve run CONFIG` on a Ray of its own, which listens on loopback only and asks nothing of other machines."""

import contextlib
import os
import select
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from servers import Server, wait_until


class LocalRay(Server):
    def __init__(self, config):
        self._home = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # Short: it holds Unix sockets.
        home = Path(self._home.name)
        # Without this file Ray asks the clouds' metadata addresses where it runs, even with usage statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        # Whatever else Ray might ask the web for ends here.
        self._web = socket.create_server(("127.0.0.1", 0))
        web = f"http://127.0.0.1:{self._web.getsockname()[1]}"
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        (home / "serve.yaml").write_text(yaml.safe_dump(config | {"http_options": {"host": "127.0.0.1", "port": port}}))
        proxies = {"http_proxy": web, "https_proxy": web, "no_proxy": "127.0.0.1,localhost"}
        environment = {
            "HOME": str(home),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this makes loopback the node's address.
            "RAY_enable_worker_prestart": "0",  # Spare workers take seconds to import Ray.
            "RAY_prestart_worker_first_driver": "0",
        }
        environment |= proxies | {name.upper(): value for name, value in proxies.items()}
        super().__init__(home / "serve.yaml", env=environment, command=(sys.executable, __file__), port=port)

    def wait_until_ready(self):
        def answers():
            time.sleep(0.2)  # Leaves the cores to Ray.
            assert self.process.poll() is None and "Traceback" not in self.log, self.log
            with contextlib.suppress(ConnectionError):  # While Ray starts, its port may take a connection and drop it.
                return self.request("/health").status == 200

        wait_until(answers, "a replica answers")
        return self

    def stop(self):
        descendants = self.processes if self.process.poll() is None else []
        super().stop()
        for process in descendants:  # Ray's workers leave the process group.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._web.close()
        self._home.cleanup()

    @property
    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @property
    def asked_the_web(self):
        return bool(select.select([self._web], [], [], 0)[0])


def keep_replica_on_loopback():
    """Each replica opens a gRPC port of Ray's on every interface, and no setting changes that."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


if __name__ == "__main__":
    import ray
    from ray.serve.scripts import cli

    ray.init(
        "local",
        num_cpus=4,  # Only decides what fits.
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=80 << 20,
        namespace="serve",
        runtime_env={"worker_process_setup_hook": "local_ray.keep_replica_on_loopback"},
    )
    cli(["run", sys.argv[1]])
