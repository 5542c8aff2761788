# Mixwell's image with Ray. The head, the workers and the server must all run the same one.
ARG MIXWELL_IMAGE=localhost/mixwell:0.2.0
FROM ${MIXWELL_IMAGE}
USER root
# KubeRay may start Ray from a login shell, which resets PATH.
RUN /opt/mixwell/bin/pip install ray==2.61.0 && ln -s /opt/mixwell/bin/ray /usr/local/bin/ray
USER 10001:10001
