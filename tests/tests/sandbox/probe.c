/* Tries one system call that no shell command makes. Exits with 0 on success, and prints errno otherwise. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

static int check_result(long result) {
    if (result < 0) {
        perror("probe");
        exit(1);
    }
    return result;
}

static int open_tcp_socket(const char *port, int (*bind_or_connect)(int, const struct sockaddr *, socklen_t)) {
    struct sockaddr_in address = {AF_INET, htons(atoi(port)), {htonl(INADDR_LOOPBACK)}};
    int descriptor = check_result(socket(AF_INET, SOCK_STREAM, 0));
    check_result(bind_or_connect(descriptor, (struct sockaddr *)&address, sizeof address));
    return descriptor;
}

/* A name that begins with @ is abstract. */
static void connect_unix(int descriptor, const char *name) {
    struct sockaddr_un address = {AF_UNIX};
    strncpy(address.sun_path, name, sizeof address.sun_path - 1);
    if (name[0] == '@') address.sun_path[0] = 0;
    check_result(connect(descriptor, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + strlen(name)));
}

/* Answers /broken with a 500, and anything else with a 200. */
static void serve_http(void) {
    int listener = open_tcp_socket("0", (void *)bind);
    check_result(listen(listener, 8));
    for (;;) {
        char request[4096] = {0};
        int client = check_result(accept(listener, NULL, NULL));
        check_result(read(client, request, sizeof request - 1));
        dprintf(client, "HTTP/1.1 %d \r\ncontent-length: 5\r\nconnection: close\r\n\r\nhello",
                strstr(request, "/broken") ? 500 : 200);
        close(client);
    }
}

int main(int argc, char **argv) {
    const char *action = argv[1], *target = argv[argc - 1];
    int socket_pair[2], pid = atoi(target);
    cpu_set_t cpus;
    char io_uring_parameters[256] = {0};
    struct rlimit limit;
    if (!strcmp(action, "serve")) {
        serve_http();
    } else if (!strcmp(action, "connect")) {
        open_tcp_socket(target, (void *)connect);
    } else if (!strcmp(action, "listen")) {
        check_result(listen(open_tcp_socket("0", (void *)bind), 1));
    } else if (!strcmp(action, "udp")) {
        check_result(socket(AF_INET, SOCK_DGRAM, 0));
    } else if (!strcmp(action, "unix")) {
        connect_unix(check_result(socket(AF_UNIX, SOCK_STREAM, 0)), target);
    } else if (!strcmp(action, "datagram-pair")) {
        check_result(socketpair(AF_UNIX, SOCK_DGRAM, 0, socket_pair));
        connect_unix(socket_pair[0], target);
    } else if (!strcmp(action, "stream-pair")) {
        check_result(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, socket_pair));
    } else if (!strcmp(action, "limit")) {
        check_result(prlimit(pid, RLIMIT_CORE, NULL, &limit));
        limit.rlim_cur = 0;
        check_result(prlimit(pid, RLIMIT_CORE, &limit, NULL));
    } else if (!strcmp(action, "priority")) {
        check_result(setpriority(PRIO_PROCESS, pid, getpriority(PRIO_PROCESS, pid)));
    } else if (!strcmp(action, "cpus")) {
        check_result(sched_getaffinity(pid, sizeof cpus, &cpus));
        check_result(sched_setaffinity(pid, sizeof cpus, &cpus));
    } else if (!strcmp(action, "tkill")) {
        check_result(syscall(SYS_tkill, pid, SIGCONT));
    } else if (!strcmp(action, "tgkill")) {
        check_result(syscall(SYS_tgkill, pid, pid, SIGCONT));
    } else if (!strcmp(action, "sigqueue")) {
        check_result(sigqueue(pid, SIGCONT, (union sigval){0}));
    } else if (!strcmp(action, "pidfd")) {
        check_result(syscall(SYS_pidfd_send_signal, check_result(syscall(SYS_pidfd_open, pid, 0)), SIGCONT, NULL, 0));
    } else if (!strcmp(action, "sigio")) {
        /* Makes the kernel send SIGIO to `pid`, which terminates it. */
        check_result(socketpair(AF_UNIX, SOCK_STREAM, 0, socket_pair));
        if (fcntl(socket_pair[0], F_SETOWN, pid) < 0) check_result(ioctl(socket_pair[0], FIOSETOWN, &pid));
        check_result(fcntl(socket_pair[0], F_SETFL, O_ASYNC));
        check_result(write(socket_pair[1], "", 1));
    } else if (!strcmp(action, "raise")) {
        check_result(raise(SIGCONT));
    } else if (!strcmp(action, "truncate")) {
        check_result(truncate(target, 0));
    } else if (!strcmp(action, "shared-memory")) {
        check_result(shmctl(check_result(shmget(IPC_PRIVATE, 1, 0600)), IPC_RMID, NULL));
    } else if (!strcmp(action, "io-uring")) {
        /* With 0 entries, the call fails with EINVAL or ENOSYS unless a seccomp filter denies it. */
        check_result(syscall(SYS_io_uring_setup, 0, io_uring_parameters));
    } else {
        return 2;
    }
    return 0;
}
