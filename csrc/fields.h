// Named numbers, as backends/native/serialize.py writes them. Buffers and weights go by their index.
#pragma once

#include <cfloat>
#include <cmath>
#include <initializer_list>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "machine.h"

namespace unstall {

using Fields = std::map<std::string, double>;

// Reading a field takes it, and `finish` refuses any that are left. So a field that only one side knows is an error.
class FieldReader {
public:
    FieldReader(std::string owner, Fields fields) : owner_(std::move(owner)), unread_(std::move(fields)) {}

    bool has(const std::string& name) const { return unread_.count(name) != 0; }

    int whole(const std::string& name, int low, int high = kMaxSize) {
        const double value = take(name);
        if (!(value >= low && value <= high))
            throw std::invalid_argument(name + " must be from " + std::to_string(low) + " to " + std::to_string(high));
        return int(value);
    }
    bool flag(const std::string& name) { return whole(name, 0, 1) != 0; }
    size_t index(const std::string& name, size_t count) { return size_t(whole(name, 0, int(count) - 1)); }

    float real(const std::string& name) {
        const double value = take(name);
        if (!(std::abs(value) <= double(FLT_MAX))) throw std::invalid_argument(name + " must be finite");
        return float(value);
    }
    // For a field that may be None in Python.
    float real_or_zero(const std::string& name) { return has(name) ? real(name) : 0; }

    // A choice among words arrives as a field such as "activation=silu". `absent` stands for None.
    template <class T>
    T choice(const std::string& name, std::initializer_list<std::pair<const char*, T>> words,
             std::optional<T> absent = std::nullopt) {
        for (const auto& [word, meaning] : words) {
            if (unread_.erase(name + "=" + word)) return meaning;
        }
        if (!absent) throw std::invalid_argument(owner_ + " lacks its field " + name + ", or has an unknown one");
        return *absent;
    }

    void finish() const {
        if (!unread_.empty()) throw std::invalid_argument(owner_ + " has no field " + unread_.begin()->first);
    }

private:
    double take(const std::string& name) {
        const auto field = unread_.extract(name);
        if (!field) throw std::invalid_argument(owner_ + " lacks its field " + name);
        return field.mapped();
    }

    std::string owner_;
    Fields unread_;
};

}  // namespace unstall
