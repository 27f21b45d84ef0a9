"""The process that holds a private Ray: python -m warmgate.engine.node.ray_head FOLDER"""

import signal
import sys
from pathlib import Path

import ray

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    context = ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=80 * 2**20,  # the least that Ray takes: only small values pass
        _temp_dir=str(folder),
    )
    (folder / "address.part").write_text(context.address_info["gcs_address"])
    (folder / "address.part").rename(folder / "address")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the keeper ends every process itself
    signal.pause()
