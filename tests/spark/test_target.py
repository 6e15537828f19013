import pytest

from clusterproof.errors import BadInput
from clusterproof.options import Options
from clusterproof.spark.target import from_stack


def test_a_stacks_source_may_hold_no_secret():
    with pytest.raises(BadInput, match="neither a password nor a query"):
        from_stack({"s3Source": "s3://bucket/digits?token=fake"}, Options())
