# From the repository's root: docker build -f examples/kubernetes/Dockerfile -t aliquot .
FROM python:3.12 AS build
COPY . /source
RUN python -m venv /opt/aliquot && /opt/aliquot/bin/pip install --no-cache-dir "/source[kubernetes]"
# Install your program's own packages here. Every node runs this image.

FROM python:3.12-slim
COPY --from=build /opt/aliquot /opt/aliquot
ENV PATH=/opt/aliquot/bin:$PATH
RUN useradd --create-home --uid 1000 aliquot
USER 1000
WORKDIR /home/aliquot
