"""Reading all partitions of a topic, in order and without gaps. Kafka is not told how far."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvexport.errors import CheckpointError, OptionError
from kvexport.kafka.settings import consumer_settings, split_url, without_secrets

try:
    from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition
    from confluent_kafka.admin import AdminClient, ConfigResource
except ImportError:
    raise CheckpointError("following a topic needs confluent-kafka; run: pip install 'kvexport[kafka]'") from None

POLL_SECONDS = 0.1
METADATA_SECONDS = 2.0  # How often to look for new partitions, and how long to wait for the answer.
CONFIG_SECONDS = 30.0

_LOST = {KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION}
# After an error of the broker's, librdkafka asks for the same offset again. These few would never pass.
_LASTING = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.UNSUPPORTED_COMPRESSION_TYPE,
    KafkaError.UNSUPPORTED_VERSION,
}
# Any other error of its own ends the reading, since it steps over messages that it cannot unpack.
_PASSING = {
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._RESOLVE,
    KafkaError._TIMED_OUT,
    KafkaError._TRANSPORT,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
}


class FollowError(ValueError):
    """Going on would lose or misplace updates, so someone has to decide."""


class Record(NamedTuple):
    source: str  # The partition, by the name under which its position is stored.
    position: int  # The offset to read next.
    value: bytes | None  # None if only the position has moved, as it does over the end of a transaction.


class Topic:
    def __init__(self, url: str, settings: Mapping[str, str], warn: Callable[[str], None], *, skip_lost: bool) -> None:
        self._brokers, self.name = split_url(url)
        self._settings, self._warn, self._skip_lost = settings, warn, skip_lost
        self._starts: Mapping[str, int] = {}
        self._positions: dict[int, int] = {}  # Of the partitions that are being read.
        self._at_end: set[int] = set()
        self._is_reachable, self._metadata_due = False, 0.0
        self._keeps_messages = False  # Whether it is known not to be compacted.
        try:
            self._consumer = Consumer({**consumer_settings(self._brokers, settings), "error_cb": self._note})
        except (KafkaException, TypeError, ValueError) as error:
            reason = error.args[0].str() if isinstance(error, KafkaException) else str(error)
            raise OptionError(f"--kafka-config: {without_secrets(reason, settings)}") from None

    def start_at(self, positions: Mapping[str, int]) -> None:
        """A partition that has no position is read from offset 0."""
        self._starts = self.own(positions)

    def own(self, positions: Mapping[str, int]) -> dict[str, int]:
        """Those of a model's positions that are in this topic."""
        return {source: at for source, at in sorted(positions.items()) if source.startswith(f"kafka:{self.name}/")}

    def poll(self) -> Record | None:
        if time.monotonic() >= self._metadata_due:
            self._find_partitions()
            self._metadata_due = time.monotonic() + METADATA_SECONDS
        if (message := self._consumer.poll(POLL_SECONDS)) is None:
            return None
        partition, offset, error = message.partition(), message.offset(), message.error()
        if not error:
            if offset > self._positions[partition] and message.key() is not None:  # Only keyed messages are compacted.
                self._explain_gap(partition, offset)
            self._at_end.discard(partition)
            return self._move(partition, offset + 1, message.value() or b"")
        if error.code() == KafkaError._PARTITION_EOF:
            self._at_end.add(partition)
            return self._move(partition, offset, None) if offset != self._positions[partition] else None
        if error.code() in _LOST:
            self._pass_lost(partition)
        elif error.code() in _PASSING or (error.code() >= KafkaError.UNKNOWN and error.code() not in _LASTING):
            self._note(error)
        else:
            raise FollowError(f"the topic {self.name} cannot be read: {self._text(error)}")
        return None

    @property
    def is_at_end(self) -> bool:
        return bool(self._positions) and self._at_end == self._positions.keys()

    def lag(self, stored: Mapping[str, int]) -> int | None:
        """The offsets between these positions and the topic's end. None while the end is not known."""
        lag = 0
        for partition in self._positions:
            end = self._consumer.get_watermark_offsets(TopicPartition(self.name, partition), cached=True)[1]
            if end < 0:
                return None
            lag += max(0, end - stored.get(self._source(partition), 0))
        return lag if self._is_reachable else None

    def close(self) -> None:
        self._consumer.close()

    def _source(self, partition: int) -> str:
        return f"kafka:{self.name}/{partition}"

    def _move(self, partition: int, position: int, value: bytes | None) -> Record:
        self._positions[partition] = position
        return Record(self._source(partition), position, value)

    def _find_partitions(self) -> None:
        self._is_reachable = False
        try:
            topic = self._consumer.list_topics(self.name, timeout=METADATA_SECONDS).topics[self.name]
        except KafkaException as error:
            self._note(error.args[0])
            return
        if topic.error:
            if not self._positions and topic.error.code() != KafkaError.LEADER_NOT_AVAILABLE:
                raise FollowError(f"{self._brokers} has no topic {self.name} to read: {self._text(topic.error)}")
            self._note(topic.error)
            return
        self._is_reachable = True
        gone = self._starts.keys() - set(map(self._source, topic.partitions))
        if gone and not self._positions and not self._skip_lost:
            raise FollowError(
                f"the model has read {min(gone)}, but there is no such partition now, so this is another topic of "
                "the same name. --skip-lost follows it all the same"
            )
        for partition in topic.partitions.keys() - self._positions.keys():
            start = self._positions[partition] = self._starts.get(self._source(partition), 0)
            self._consumer.incremental_assign([TopicPartition(self.name, partition, start)])

    def _explain_gap(self, partition: int, offset: int) -> None:
        """Transactions leave gaps between offsets, and so does compaction, which drops whole messages of updates."""
        if self._skip_lost or self._keeps_messages:
            return
        gap = f"{self._source(partition)} has no messages from offset {self._positions[partition]} to {offset - 1}"
        try:
            policy = self._cleanup_policy()
        except KafkaException as error:
            raise FollowError(
                f"{gap}, and Kafka does not tell whether compaction removed them: {self._text(error.args[0])}. Allow "
                "DescribeConfigs on the topic, or pass --skip-lost if it is not compacted"
            ) from None
        if "compact" in policy:
            raise FollowError(
                f"{gap}, and it is compacted, so updates may be missing. Set its cleanup.policy to delete. Export a "
                "checkpoint that has them, and then let --skip-lost go on"
            )
        self._keeps_messages = True

    def _cleanup_policy(self) -> str:
        admin = AdminClient(consumer_settings(self._brokers, self._settings))
        (answer,) = admin.describe_configs(
            [ConfigResource("topic", self.name)], request_timeout=CONFIG_SECONDS
        ).values()
        return str(answer.result()["cleanup.policy"].value)

    def _pass_lost(self, partition: int) -> None:
        lost = (
            f"Kafka does not have offset {self._positions[partition]} of {self._source(partition)}, which is the next "
            "to read: it has expired, or the topic was cut short or made anew"
        )
        if not self._skip_lost:
            raise FollowError(
                f"{lost}. Updates may be missing. Export a checkpoint that has them, and then let --skip-lost go on "
                "from the oldest message"
            )
        self._warn(f"{lost}. Going on from the oldest message")
        self._at_end.discard(partition)
        self._consumer.incremental_unassign([TopicPartition(self.name, partition)])
        self._consumer.incremental_assign([TopicPartition(self.name, partition, OFFSET_BEGINNING)])

    def _note(self, error: Any) -> None:
        self._warn(f"waiting for Kafka: {self._text(error)}")

    def _text(self, error: Any) -> str:
        # Without how long an attempt took, so that the same failure reads the same.
        return without_secrets(error.str(), self._settings).partition(" (after ")[0]
