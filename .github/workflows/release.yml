# A tag such as v0.1.0 drafts a release with the programs, the images and the chart.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-22.04, arch: amd64}
          - {runner: ubuntu-22.04-arm, arch: arm64}
    # An old glibc, so that the programs run on the images' base and on anything newer.
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
      - name: Build the programs
        run: |
          rustup default 1.95
          cargo build --locked --release -p turnbridge-agent-host -p turnbridge-worker-proxy -p turnbridge-gateway
          mkdir bin dist
          cp target/release/{agent-host,worker-proxy,a2a-gateway} LICENSE bin
          test "$(bin/worker-proxy --version)" = "worker-proxy ${GITHUB_REF_NAME#v}"
          tar -C bin -czf "dist/turnbridge-$GITHUB_REF_NAME-linux-$ARCH.tar.gz" .
      - name: Build the images
        run: |
          for name in host worker; do
            image=turnbridge-$name:${GITHUB_REF_NAME#v}
            docker build --file "deploy/Containerfile.$name" --build-context binaries=bin --tag "$image" deploy
            docker save "$image" | gzip >"dist/turnbridge-$name-image-$GITHUB_REF_NAME-$ARCH.tar.gz"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Package the chart
        run: helm package charts/turnbridge --destination dist --version "${GITHUB_REF_NAME#v}" --app-version "${GITHUB_REF_NAME#v}"
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && sha256sum ./*gz >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes dist/*
