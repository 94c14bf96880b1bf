/* Usage: catch_limit FILE PID USUAL. Stops the process while FILE holds another value. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static long long limit(int file)
{
	char text[32] = "";

	if (pread(file, text, sizeof(text) - 1, 0) <= 0)
		exit(2);
	return atoll(text);
}

int main(int argc, char **argv)
{
	if (argc != 4)
		return 2;
	int file = open(argv[1], O_RDONLY), pid = atoi(argv[2]);
	long long usual = atoll(argv[3]);

	for (;;) {
		if (limit(file) == usual)
			continue;
		if (kill(pid, SIGSTOP))
			return 1;
		usleep(200000);
		if (limit(file) != usual)
			return 0;
		kill(pid, SIGCONT);
	}
}
