"""librdkafka's mock cluster, which speaks Kafka's protocol on loopback. Its topics have four partitions."""

import json
import uuid

from confluent_kafka import Producer

QUIET = {"enable.metrics.push": False, "log_level": 0, "linger.ms": 0}


class Kafka:
    """The cluster lives as long as this object."""

    def __init__(self):
        self._producer = Producer({"test.mock.num.brokers": 1, **QUIET})
        (broker,) = self._producer.list_topics(timeout=60).brokers.values()
        self.port, self.address = broker.port, f"{broker.host}:{broker.port}"

    def topic(self, name=None):
        name = name or uuid.uuid4().hex
        self._producer.list_topics(name, timeout=60)
        return Topic(self._producer, name, f"kafka://{self.address}/{name}")


class Topic:
    def __init__(self, producer, name, url):
        self._producer, self.name, self.url = producer, name, url

    def send(self, *messages, partition=0, key=None):
        for message in messages:
            value = json.dumps(message) if isinstance(message, dict) else message
            self._producer.produce(self.name, value, key, partition=partition)
        assert self._producer.flush(60) == 0
