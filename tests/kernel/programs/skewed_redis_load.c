/* Usage: skewed_redis_load SOCKET KEYS. Stores KEYS values of 4000 bytes, then reads them with
 * Zipf(1.2) popularity, checking each. Prints the reads per second. SIGTERM checks all and exits. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define VALUE_BYTES 4000
#define SKEW 1.2
#define BATCH 100

static volatile sig_atomic_t stopping;
static FILE *requests, *replies;

static void stop(int number)
{
	stopping = number;
}

static const char *value_of(long key)
{
	static char value[VALUE_BYTES + 1];

	memset(value, 'a' + key % 26, VALUE_BYTES);
	value[sprintf(value, "%ld", key)] = '-';
	return value;
}

static void expect(const char *text)
{
	char line[VALUE_BYTES + 8];

	fflush(requests);
	if (!fgets(line, sizeof(line), replies) || strncmp(line, text, strlen(text))) {
		puts("a reply is wrong");
		exit(1);
	}
}

static void set(long first, long count)
{
	for (long key = first; key < first + count; key++) {
		char name[24];
		int length = sprintf(name, "%ld", key);

		fprintf(requests, "*3\r\n$3\r\nSET\r\n$%d\r\n%s\r\n$%d\r\n%s\r\n", length, name,
			VALUE_BYTES, value_of(key));
	}
	while (count--)
		expect("+OK");
}

static void get(long first, long count)
{
	for (long key = first; key < first + count; key++)
		fprintf(requests, "GET %ld\r\n", key);
	for (long key = first; key < first + count; key++) {
		expect("$");
		expect(value_of(key));
	}
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* Ranks are scattered, so that popular keys are not neighbours in the server's memory. */
static long popular_key(long keys)
{
	double rank = pow(1 + drand48() * (pow(keys + 1, 1 - SKEW) - 1), 1 / (1 - SKEW));

	return (long)rank * 7919 % keys;
}

int main(int argc, char **argv)
{
	static char in[1 << 16], out[1 << 16];
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int server = socket(AF_UNIX, SOCK_STREAM, 0);

	if (argc != 3)
		return 2;
	long keys = atol(argv[2]) / BATCH * BATCH;

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", argv[1]);
	while (connect(server, (struct sockaddr *)&address, sizeof(address)))
		usleep(100000);
	requests = fdopen(server, "w");
	replies = fdopen(dup(server), "r");
	setvbuf(requests, out, _IOFBF, sizeof(out));
	setvbuf(replies, in, _IOFBF, sizeof(in));
	signal(SIGTERM, stop);
	for (long key = 0; key < keys; key += BATCH)
		set(key, BATCH);
	while (!stopping) {
		double start = now();
		long reads = 0;

		/* The pause stands for the network, and leaves the harvester a processor. */
		for (; now() - start < 1; reads++, usleep(2000))
			get(popular_key(keys), 1);
		printf("%.1f\n", reads / (now() - start));
		fflush(stdout);
	}
	for (long key = 0; key < keys; key += BATCH)
		get(key, BATCH);
	puts("intact");
	return 0;
}
