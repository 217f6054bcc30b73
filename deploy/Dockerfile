# One image for every node, and for launchers. From the repository's root:
#
#     docker build --file deploy/Dockerfile --tag callboard .
#
# A team's own code travels with `callboard deploy`. Install the libraries that it imports here.
FROM python:3.11-slim

# KubeRay's health probes use wget, and ray[default] has the endpoints that they ask.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY callboard /src/callboard
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[postgres,server,mcp,otel]" "ray[default]" \
    && rm -rf /src

RUN useradd --create-home --uid 1000 callboard
USER 1000
WORKDIR /home/callboard
ENV RAY_USAGE_STATS_ENABLED=0

CMD ["callboard", "--help"]
