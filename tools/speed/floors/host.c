/* host KIND SIZE...: the least that a ping-pong between CPUs 0 and 1 can cost, with no library and no
 * statistics. Prints a size and its mean half round trip in microseconds on each line.
 *
 *   line     one cache line crosses; above 8 bytes the receiver also copies the message, once
 *   touched  the same, with one byte in 64 written before and read after
 *   socket   a spinning TCP socket on loopback */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NEED(condition) do { if (!(condition)) { perror(#condition); exit(1); } } while (0)

enum { LARGEST = 4 << 20 };

struct side {
  _Alignas(4096) atomic_ulong messages;
  _Alignas(4096) char out[LARGEST], in[LARGEST];
};

static struct side *own, *other;
static unsigned long given, taken;
static int connection, touching;

static void give_line(size_t size) {
  for (size_t at = 0; touching && at < size; at += 64) own->out[at] = (char)given;
  atomic_store_explicit(&own->messages, ++given, memory_order_release);
}

static void take_line(size_t size) {
  for (taken++; atomic_load_explicit(&other->messages, memory_order_acquire) != taken;) {}
  if (size > 8) memcpy(own->in, other->out, size);
  char sum = 0;
  for (size_t at = 0; touching && at < size; at += 64) sum ^= own->in[at];
  __asm__ volatile("" : : "r"(sum));
}

static void give_socket(size_t size) {
  for (ssize_t moved; size > 0; size -= moved > 0 ? moved : 0) moved = send(connection, own->out + LARGEST - size, size, MSG_DONTWAIT);
}

static void take_socket(size_t size) {
  for (ssize_t moved; size > 0; size -= moved > 0 ? moved : 0) moved = recv(connection, own->in + LARGEST - size, size, MSG_DONTWAIT);
}

static inline double microseconds(int leads, long count, size_t size, void give(size_t), void take(size_t)) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (long exchange = 0; exchange < count; exchange++) {
    if (leads) give(size);
    take(size);
    if (!leads) give(size);
  }
  clock_gettime(CLOCK_MONOTONIC, &end);
  return ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / count / 2;
}

static void join_sockets(int ends[2]) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t length = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  NEED(!bind(listener, (void *)&address, length) && !listen(listener, 1) && !getsockname(listener, (void *)&address, &length));
  NEED(!connect(ends[0] = socket(AF_INET, SOCK_STREAM, 0), (void *)&address, length) && (ends[1] = accept(listener, 0, 0)) >= 0);
  for (int end = 0; end < 2; end++) NEED(!setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
}

int main(int count, char **arguments) {
  NEED(count > 2);
  int sockets = !strcmp(arguments[1], "socket"), ends[2] = {0};
  touching = !strcmp(arguments[1], "touched");
  if (sockets) join_sockets(ends);
  struct side *sides = mmap(0, 2 * sizeof *sides, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  NEED(sides != MAP_FAILED);
  int leads = fork() != 0;
  alarm(60);
  cpu_set_t cpu;
  CPU_ZERO(&cpu);
  CPU_SET(leads, &cpu);
  NEED(!sched_setaffinity(0, sizeof cpu, &cpu));
  own = sides + leads, other = sides + !leads, connection = ends[leads];
  for (char **argument = arguments + 2; *argument; argument++) {
    size_t size = strtoul(*argument, 0, 10);
    NEED(size <= LARGEST);
    memset(own->out, 1, size);
    long exchanges = 20 + (sockets ? 5000 : 20000) / (1 + size / (sockets ? 8192 : 2048));
    double time = 0;
    for (long run = exchanges / 10; run <= exchanges; run += exchanges - exchanges / 10)
      time = sockets ? microseconds(leads, run, size, give_socket, take_socket) : microseconds(leads, run, size, give_line, take_line);
    if (leads) printf("%zu %.5f\n", size, time);
  }
  if (leads) wait(0);
}
