# `ctrmill serve`, as in docs/serving.md. This file has not been built or tested.
FROM python:3.11-slim
COPY . /tmp/ctrmill
RUN pip install --no-cache-dir -c /tmp/ctrmill/requirements.txt '/tmp/ctrmill[serve]' && useradd --create-home ctrmill
USER ctrmill
EXPOSE 8000
ENTRYPOINT ["ctrmill", "serve", "--host", "0.0.0.0", "--token-file", "/run/secrets/token"]
