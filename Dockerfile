# Never built by this project's tests.
FROM python:3.12-slim
COPY pyproject.toml README.md /source/
COPY src /source/src
RUN pip install --no-cache-dir /source && useradd --create-home --uid 1000 budwood && install -d -o budwood /data
# It runs as root, which SageMaker expects. Elsewhere, drop root with `docker run --user budwood`.
ENV BUDWOOD_HOST=0.0.0.0 BUDWOOD_CACHE=/data/budwood HF_HOME=/data/hub
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["budwood"]
CMD ["serve"]
