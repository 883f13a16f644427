# From the root of the repository:
#   docker build -f examples/deploy/Dockerfile -t millrace:0.2.0 .
FROM debian:12 AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl make
COPY . /source
WORKDIR /source
RUN make package && build/tools/micromamba create --yes --prefix /opt/millrace --override-channels \
      --channel ./build/dist/conda --channel conda-forge millrace

FROM debian:12-slim
COPY --from=build /opt/millrace /opt/millrace
ENV PATH=/opt/millrace/bin:$PATH MILLRACE_HOME=/data HF_HOME=/data/huggingface
RUN useradd --uid 1000 millrace && install -d -o millrace /data
USER 1000
VOLUME /data
EXPOSE 7070 8080
ENTRYPOINT ["millrace"]
