"""Reads a topic."""

import pytest

import blobflow


def test_avro_of_two_schemas_gives_typed_rows(scratch, topic):
    assert blobflow.ingest(**topic.job(free=3)).rows == 3
    scratch.assert_each_row_once()
    assert {row["id"]: row["score"] for row in scratch.rows()} == {0: None, 1: None, 2: 2.0}


def test_a_wrong_login_names_its_keyword_and_not_its_secret(topic):
    job = topic.job(free=1) | {"kafka_registry_auth": {"token": "wrong-secret"}}
    with pytest.raises(blobflow.IngestError, match="credentials in `kafka_registry_auth`") as error:
        blobflow.ingest(**job)
    assert "wrong-secret" not in str(error.value)
