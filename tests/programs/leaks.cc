// A threaded C++ program. With `lose` as its argument, it makes a cycle of shared pointers.
#include <future>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

struct Peer {
    std::shared_ptr<Peer> other;
    std::string name = std::string(100, 'x');
};

static auto *registry = new std::map<int, std::string>;
static auto *strings = new std::string[3];
static thread_local std::vector<std::string> notes;

static void work(bool loses) {
    for (int i = 0; i < 500; i++) notes.push_back(std::string(i, 'y'));
    auto one = std::make_shared<Peer>(), other = std::make_shared<Peer>();
    one->other = other;
    if (loses) other->other = one;
    try {
        throw std::runtime_error(one->name);
    } catch (const std::exception &) {
    }
}

int main(int, char **argv) {
    std::vector<std::future<void>> results;
    for (int i = 0; i < 4; i++) results.push_back(std::async(std::launch::async, work, argv[1] == std::string("lose")));
    for (auto &result : results) result.get();
    std::promise<void> started;
    std::thread([&started] {
        notes.push_back(std::string(200, 'z'));
        started.set_value();
        std::this_thread::sleep_for(std::chrono::hours(1));
    }).detach();
    started.get_future().get();
    (*registry)[1] = strings[2] = std::string(300, 'k');
    std::cout << registry->size() << std::endl;
}
