// A reference into a vector that has since grown, for docs/debugging.md.
#include <cstdio>
#include <vector>

namespace jobs {

struct Job { int id; int attempts; };

class Queue {
public:
    Job &add(int id) { return jobs.emplace_back(Job{id, 0}); }

    void retry(Job &job) {
        add(job.id);
        job.attempts++;
    }

private:
    std::vector<Job> jobs;
};

}

int main() {
    jobs::Queue queue;
    queue.retry(queue.add(7));
    std::puts("done");
}
