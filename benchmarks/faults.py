"""A campaign of seeded faults. Each run must end with a clean run's bytes, and no partial output may ever load."""

import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.measure import parser_for, prepare, print_header, print_row, remove
from dist_convert import convert
from dist_convert.storage import stores
from tests.support import processes, servers, synthetic
from tests.support.synthetic import model_digests

JOBS = [
    {"to": "safetensors"},
    {"to": "compressed-tensors", "quantization": "W8A8", "max_shard_size": 20_000_000},
    {"to": "mlc", "quantization": "q4f16_1"},
    {"to": "safetensors", "rotate": True},
    {"quantization": "int8"},
]
ON_THREADS = ["kill driver", "terminate", "store down", "500", "503", "short reads", "lost replies"]
ON_RAY = ["kill actor", "kill node", "kill driver on Ray", "terminate on Ray"]
FULL_DISK = "full disk"
RATE = 20e6
RUN_SECONDS = 1.5
"""About what the data phase takes at that rate. Faults fall within it, the commit included."""


@dataclass
class Campaign:
    work: Path
    store: servers.Store
    proxy: servers.Proxy
    cluster: object

    def __post_init__(self):
        source = synthetic.write_model(self.work / "source", synthetic.llama(512, 1024, 20, 8, 4, 1024))
        self.source = self.store.upload(source)
        self.clean = [
            model_digests(convert(source, self.work / f"clean{i}", **job).output) for i, job in enumerate(JOBS)
        ]

    def trial(self, seed, fault):
        """Returns whether the fault cut the first run off, and the seconds that it took to exit after a signal."""
        chance = random.Random(seed)
        number, on_disk = chance.randrange(len(JOBS)), fault == FULL_DISK or chance.random() < 0.5
        folder = self.work / "disk" / str(seed)
        output = str(folder) if on_disk else self.store.new_url()
        job = {
            "source": self.source,
            "output": output,
            **JOBS[number],
            "workers": 2,
            "part_size": 1 << 20 if on_disk else None,
        }
        job |= {"source_options": self.proxy.options, "output_options": {} if on_disk else self.proxy.options}
        self.proxy.bytes_per_second = RATE
        with self._watching(output, on_disk, number), self._disk(fault == FULL_DISK, chance) as make_room:
            with processes.started("convert", ray=self.cluster.address if fault in ON_RAY else "off", **job) as process:
                time.sleep(chance.uniform(0, RUN_SECONDS))
                self._inject(fault, process, chance)
                struck_at = time.monotonic()
                first = processes.finish(process)
                exit_seconds = time.monotonic() - struck_at if "terminate" in fault else 0
            is_fatal = fault.startswith(("kill driver", "terminate", FULL_DISK))
            assert first.returncode in ((0, 1, -9, 143) if is_fatal else (0,)), (seed, fault, first.stderr)
            self.proxy.fault, self.proxy.bytes_per_second = lambda *_: None, None
            make_room()
            convert(**job)
            found = model_digests(folder if on_disk else self.store.download(output, folder))
            assert found == self.clean[number], (seed, fault)
            assert on_disk or not self.store.open_uploads(output), (seed, fault)
        remove(folder)
        return bool(first.returncode or first.stderr), exit_seconds

    def _inject(self, fault, process, chance):
        if fault.startswith(("kill driver", "terminate")):
            process.send_signal(signal.SIGKILL if fault.startswith("kill") else signal.SIGTERM)
        elif fault == "kill actor":
            with contextlib.suppress(IndexError, psutil.Error):  # The run may be over.
                chance.choice(processes.busy_actors()).kill()
        elif fault == "kill node":
            self.cluster.remove_node(
                chance.choice(sorted(self.cluster.worker_nodes, key=lambda node: node.node_id)), allow_graceful=False
            )
            self.cluster.add_node(num_cpus=1)
        elif fault != FULL_DISK:
            kind = {"store down": "down", "short reads": "short", "lost replies": "lost reply"}.get(fault) or int(fault)
            until, share = time.monotonic() + chance.uniform(0.5, 3), 1 if kind == "down" else 0.7
            self.proxy.fault = lambda *_: kind if time.monotonic() < until and chance.random() < share else None

    @contextlib.contextmanager
    def _disk(self, is_small, chance):
        disk = self.work / "disk"
        disk.mkdir(exist_ok=True)
        if not is_small:
            yield lambda: None
            return
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={chance.randrange(2, 24)}m", "tmpfs", disk], check=True)
        try:
            yield lambda: subprocess.run(["mount", "-o", "remount,size=400m", disk], check=True)
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)

    @contextlib.contextmanager
    def _watching(self, output, on_disk, number):
        """Whenever the file that a loader opens first is there, every other file must be there, whole."""
        expected = {
            path.name: path.stat().st_size
            for path in (self.work / f"clean{number}").iterdir()
            if "dist-convert" not in path.name
        }
        entry = next(name for name in ("model.bin", "mlc-chat-config.json", "config.json") if name in expected)
        folder = stores.open_output(output, {} if on_disk else self.store.options)
        ended, violations = threading.Event(), []

        def watch():
            while not ended.wait(0.005 if on_disk else 0.03):
                if folder.find(entry):
                    sizes = {name: blob.size for name, blob in folder.files().items()}
                    violations.extend(expected.items() - sizes.items())
                    return

        (watcher := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()
        assert not violations, violations


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--count", type=int, default=108)
    given = parser.parse_args()
    prepare(given.work)
    remove(work := given.work / "faults")
    faults = ON_THREADS + ON_RAY + [FULL_DISK] * (os.geteuid() == 0)  # Mounting a small disk needs root.
    outcomes = collections.defaultdict(list)
    with (
        servers.run_minio(work / "minio") as store,
        servers.Proxy(store.port) as proxy,
        processes.ray_cluster(1, 1) as cluster,
    ):
        campaign = Campaign(work, store, proxy, cluster)
        for seed in range(given.count):
            fault = faults[seed % len(faults)]
            outcomes[fault].append(campaign.trial(seed, fault))
            print(seed, fault, outcomes[fault][-1], file=sys.stderr, flush=True)
    print_header("Fault", "Runs, all ending with the clean bytes", "Cut off, or warned of it", "Slowest exit")
    for fault, rows in outcomes.items():
        slowest = max(seconds for _, seconds in rows)
        print_row(fault, len(rows), sum(noticed for noticed, _ in rows), f"{slowest:.1f} s" if slowest else "")
    remove(work)


if __name__ == "__main__":
    main()
