FROM python:3.12-slim
COPY pyproject.toml README.md /source/
COPY src /source/src
RUN pip install --no-cache-dir /source && useradd --create-home budwood && install -d -o budwood /data
USER budwood
ENV BUDWOOD_HOST=0.0.0.0 BUDWOOD_CACHE=/data/budwood HF_HOME=/data/hub
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["budwood"]
CMD ["serve"]
