apiVersion: v2
name: mixwell
description: A GPU server for MCMC, Gaussian mixtures and variational inference
type: application
version: 0.2.0
appVersion: "0.2.0"
# gRPC probes are stable from 1.27.
kubeVersion: ">=1.27.0-0"
