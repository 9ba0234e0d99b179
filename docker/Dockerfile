# From the repository's root: docker build --file docker/Dockerfile --tag airflow-batch .
FROM apache/airflow:3.3.2-python3.11

COPY --chown=airflow:0 . /tmp/airflow-batch

# With all that the image has pinned as it is, pip can only add packages, and fails rather than change one.
RUN pip list --format=freeze > /tmp/airflow-batch/installed.txt \
    && pip install --no-cache-dir --constraint /tmp/airflow-batch/installed.txt \
        "/tmp/airflow-batch[xlsx]" \
    && rm -r /tmp/airflow-batch

# A new volume takes its owner and mode from the folder that it is mounted on. Without one, it would be root's.
RUN mkdir --mode=0700 "${AIRFLOW_HOME}/batch"
