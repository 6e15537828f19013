"""One Spark context that runs the script named on each line of input, as a Databricks cluster's driver does."""

import io
import json
import runpy
import sys
import time
import traceback
from contextlib import redirect_stdout

from pyspark.sql import SparkSession

context = SparkSession.builder.master(sys.argv[1]).appName("shared").getOrCreate().sparkContext
while context._jsc.sc().getExecutorIds().size() < 2:
    time.sleep(0.2)
for line in sys.stdin:
    sys.argv = json.loads(line)
    error = ""
    with redirect_stdout(io.StringIO()) as logs:
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except BaseException:
            error = traceback.format_exc()
    print(json.dumps([logs.getvalue(), error]), flush=True)
