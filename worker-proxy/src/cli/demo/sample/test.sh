#!/bin/sh
mkdir -p out
failures=0

check() {
    sh slug.sh "$1" >out/slug
    if [ "$(cat out/slug)" = "$2" ]; then
        echo "ok    $1"
    else
        echo "FAIL  $1: got $(cat out/slug)"
        failures=$((failures + 1))
    fi
}

check "Hello World" hello-world
check "Warm Pods Answer Fast" warm-pods-answer-fast
exit "$failures"
