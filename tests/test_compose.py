"""docker-compose.yml without Docker: its own commands and environment, as local processes.

Only what a container would give them is swapped: host names and ports become loopback ones, mounts local paths.
librdkafka's mock cluster stands in for Kafka's image.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml
from numpy.testing import assert_array_equal

import kvexport
from tests.support.kafka import Kafka
from tests.support.redis import HOST, RedisServer, free_port, wait_until
from tests.support.services import serving

ROOT = Path(__file__).parents[1]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1])


class Project(ExitStack):
    def __init__(self):
        super().__init__()
        self.port = free_port()
        self.redis = {}
        self._started = set()
        self._swaps = {"$$": "$", "0.0.0.0": HOST, "8000": str(self.port)}

    def up(self, name):
        """Start a service after those that it depends on, and check its health."""
        service = SERVICES[name]
        for needed in sorted(service.get("depends_on", {}).keys() - self._started):
            self.up(needed)
        self._started.add(name)
        if name == "kafka":
            self.kafka = Kafka()
            self._swaps[re.search(r"INSIDE://([^,]*)", service["environment"]["KAFKA_ADVERTISED_LISTENERS"])[1]] = (
                self.kafka.address
            )
            return
        for volume in service.get("volumes", ()):
            if volume.startswith("./"):
                here, there, _ = volume.split(":")
                self._swaps[there] = str(ROOT / here)

        words, environment = self._command(service), self._environment(service)
        check = [self._local(word) for word in service.get("healthcheck", {}).get("test", ())[1:]]
        if words[0] == "redis-server":
            redis = self.redis[name] = self.enter_context(RedisServer(*words[1:], "--cluster-port", free_port()))
            self._swaps[f"{name}:6379"] = f"{HOST}:{redis.port}"
            check[1:1] = ["-p", str(redis.port)]
        elif "--topic" in words:
            assert self.kafka.address in words
            self.topic = self.kafka.topic(words[words.index("--topic") + 1])
        elif "follow" in words:
            self.callback(self.enter_context(subprocess.Popen(words, env=environment)).kill)
        elif "ports" in service:
            self.enter_context(serving(words, self.port, env=environment))
        else:
            subprocess.run(words, env=environment, check=True, timeout=120)
        if check:
            subprocess.run(check, env=environment, check=True, timeout=60)

    def _command(self, service):
        command = service["command"]
        words = shlex.split(command) if isinstance(command, str) else command
        return [self._local(word) for word in (ENTRYPOINT if "build" in service else []) + words]

    def _environment(self, service):
        given = {name: self._local(value) for name, value in service.get("environment", {}).items() if value}
        return given | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def _local(self, text):
        return re.sub("|".join(map(re.escape, self._swaps)), lambda match: self._swaps[match[0]], text)

    def assert_serves_the_example(self, version):
        url = f"http://{HOST}:{self.port}/v1/models/recommender/lookup"
        body = {"version": version, "tables": {"item_embedding": {"keys": list(range(1000))}}}
        vectors = httpx.post(url, json=body, trust_env=False).json()["tables"]["item_embedding"]["vectors"]
        assert_array_equal(np.float32(vectors), np.load(ROOT / "examples" / "recommender.npz")["item_embedding"])


def test_the_example_is_served_and_outlives_a_restart_of_redis():
    with Project() as project:
        project.up("export")
        project.redis["redis"].restart()
        project.up("server")
        project.assert_serves_the_example(1)
        with project.redis["redis"].client() as client:
            assert client.info("memory")["maxmemory_policy"] == "noeviction"


@pytest.mark.heavy
def test_the_cluster_profile_forms_a_cluster_and_can_be_brought_up_again():
    with Project() as project:
        project.up("cluster-server")
        project.assert_serves_the_example(1)
        roles = []
        for node in project.redis.values():
            with node.client() as client:
                roles.append(client.info("replication")["role"])
        assert sorted(roles) == ["master"] * 3 + ["slave"] * 3

        project.up("cluster-create")
        project.up("cluster-export")
        project.assert_serves_the_example(2)


def test_the_kafka_profile_serves_the_message_of_the_guide_also_after_another_export():
    message = re.search(r"^echo '(.*?)'", (ROOT / "docs/guides/streaming.md").read_text(), re.MULTILINE)[1]
    (upsert,) = json.loads(message)["upserts"]
    with Project() as project:
        project.up("follower")
        project.topic.send(message)
        with kvexport.open_store(project.redis["redis"].url) as store:

            def is_served():
                return (
                    store.snapshot("ranker").lookup(upsert["table"], upsert["keys"]).vectors.tolist()
                    == upsert["vectors"]
                )

            wait_until(is_served, "the streamed row")
            project.up("ranker-export")
            assert is_served()


@pytest.mark.heavy
def test_compose_accepts_the_file_and_publishes_on_loopback_only():
    words = ["docker-compose", "--profile", "*", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(words, cwd=ROOT))["services"]
    assert services.keys() == SERVICES.keys()
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {HOST}
