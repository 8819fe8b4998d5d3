# NOT BUILT: this file has never been through `docker build`. docs/serving.md says how to run it.
FROM python:3.15-slim
RUN --mount=type=bind,target=/source pip install --no-cache-dir "/source[serve]" && useradd --create-home tallyrt
USER tallyrt
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD ["python", "-c", "import urllib.request as x; x.urlopen('http://127.0.0.1:8000/ready')"]
# It refuses to start without TALLYRT_TOKEN or --token-file.
ENTRYPOINT ["tallyrt", "serve", "--model", "/bundle", "--host", "0.0.0.0"]
