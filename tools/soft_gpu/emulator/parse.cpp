// PTX text to a Kernel. Anything that is not understood is an error when it runs, never a silent
// no-op.
#include <sstream>
#include <unordered_map>

#include "machine.h"

using std::string;

s64 number(const string& text) {
  if (text.size() > 2 && text[0] == '0' && strchr("fFdD", text[1]))
    return strtoull(&text[2], 0, 16);
  if (text.find('.') != string::npos) return std::bit_cast<u32>(strtof(text.c_str(), 0));
  return text[0] == '-' ? strtoll(text.c_str(), 0, 0) : strtoull(text.c_str(), 0, 0);
}

namespace {

std::vector<string> split(const string& text, const char* separators) {
  std::vector<string> parts;
  for (size_t at = 0; (at = text.find_first_not_of(separators, at)) != string::npos;) {
    size_t end = std::min(text.find_first_of(separators, at), text.size());
    parts.push_back(text.substr(at, end - at));
    at = end;
  }
  return parts;
}

// ".param .align 8 .b8 name[80]" and the like.
struct Variable {
  string name;
  int size, alignment;
};

Variable variable(const string& text) {
  auto words = split(text.substr(0, text.find('=')), " \t;,");
  Variable v{words.back(), 0, 0};
  for (size_t i = 0; i < words.size(); i++) {
    if (words[i].size() > 2 && words[i][0] == '.' && isdigit(words[i][2]))
      v.size = atoi(&words[i][2]) / 8;
    if (words[i] == ".align" && text.find(".ptr") == string::npos) v.alignment = stoi(words[i + 1]);
  }
  if (!v.alignment) v.alignment = v.size;
  if (size_t open = v.name.find('['); open != string::npos) {
    v.size *= atoi(&v.name[open + 1]);
    v.name.resize(open);
  }
  return v;
}

struct Parser : Statement {
  Kernel& kernel;
  std::unordered_map<string, int> slots, labels;
  std::unordered_map<string, bool> wide;  // by name, or by the prefix of a numbered family
  std::unordered_map<string, u64> symbols;
  std::vector<std::pair<size_t, string>> branches;

  explicit Parser(Kernel& kernel) : kernel(kernel) {
    const char* names[] = {"tid", "ntid", "ctaid", "nctaid"};
    for (int i = 0; i < 12; i++) slots[string("%") + names[i / 3] + "." + "xyz"[i % 3]] = i;
    slots["%laneid"] = LANEID;
    slots["_"] = SINK;
  }

  const bool* declared(const string& name) {
    auto found = wide.find(name);
    if (found == wide.end())
      found = wide.find(name.substr(0, name.find_last_not_of("0123456789") + 1) + "<");
    return found == wide.end() ? nullptr : &found->second;
  }

  bool is_wide(const string& name) override { return declared(name) && *declared(name); }

  int constant(u64 value) {
    auto [entry, fresh] = kernel.constants.try_emplace(value, kernel.slots);
    if (fresh) kernel.slots += 2;
    return entry->second;
  }

  int slot(const string& name) override {
    if (auto found = slots.find(name); found != slots.end()) return found->second;
    if (isdigit(name[0]) || name[0] == '-') return constant(number(name));
    if (auto found = symbols.find(name); found != symbols.end()) return constant(found->second);
    if (!declared(name)) throw std::runtime_error("unknown operand " + name);
    kernel.slots += 1 + is_wide(name);
    return slots[name] = kernel.slots - 1 - is_wide(name);
  }

  void declare_shared(const string& text) {
    Variable v = variable(text);
    int begin = (kernel.static_shared + v.alignment - 1) / v.alignment * v.alignment;
    symbols[v.name] = begin;
    kernel.static_shared = begin + v.size;
  }

  void statement(string text, int line, const string& source) {
    auto head = split(text, " \t,");
    if (head[0] == ".reg" || head[0].starts_with(".reg.")) {
      for (auto& word : head) {
        if (word[0] != '.') {
          wide[word.substr(0, word.find('<') == string::npos ? string::npos : word.find('<') + 1)] =
              text.find("64 ") < text.find(word);
        }
      }
      return;
    }
    if (head[0] == ".shared") return declare_shared(text);
    if (head[0] == ".local") symbols[variable(text).name] = 0;
    if (head[0] == ".pragma" || head[0] == ".local" || head[0] == ".param" ||
        head[0].starts_with("st.param")) {
      return;
    }
    Instruction in;
    in.ptx_line = line;
    in.source = source;
    in.text = text;
    size_t at = 0;
    if (head[0][0] == '@') {
      in.negated = head[0][1] == '!';
      in.guard = slot(head[0].substr(1 + in.negated));
      at = text.find(head[1], head[0].size());
    }
    size_t end = std::min(text.find_first_of(" \t{", at), text.size());
    words = split(text.substr(at, end - at), ".");
    for (auto& word : words) word = word.substr(0, word.starts_with("shared::") ? 6 : string::npos);
    operands.clear();
    for (at = end; (at = text.find_first_not_of(" \t,", at)) != string::npos; at = end + 1) {
      end = std::min(text.find(text[at] == '{'   ? '}'
                               : text[at] == '[' ? ']'
                                                 : ',',
                               at),
                     text.size());
      operands.push_back(split(text.substr(at, end - at), " \t,{[+|"));
    }
    if (words[0] == "bra") {
      in.flow = Flow::branch;
      branches.emplace_back(kernel.code.size(), operands[0][0]);
    } else if (words[0] == "ret" || words[0] == "exit") {
      in.flow = Flow::exit;
    } else if (words[0] == "bar" && has("warp")) {
      in.flow = Flow::collective;
      in.run = [](Warp&, Instruction&, u32) {};
    } else if ((words[0] == "bar" || words[0] == "barrier") && has("sync") &&
               operands.size() == 1) {
      in.flow = Flow::barrier;
    } else if (words[0] == "trap" ||
               (words[0] == "call" && text.find("__assertfail") != string::npos)) {
      in.run = [](Warp&, Instruction&, u32) { throw Fault(710, "device-side assert"); };
    } else if (!decode_tensor(*this, in) && !decode_memory(*this, in) &&
               !decode_arithmetic(*this, in)) {
      throw std::runtime_error("unsupported instruction");
    }
    kernel.code.push_back(std::move(in));
  }
};

}  // namespace

void parse(Kernel& kernel) {
  Parser parser(kernel);
  std::map<string, string> files;
  std::vector<string> lines;
  std::istringstream stream(kernel.ptx);
  for (string line; getline(stream, line);) {
    if (auto words = split(line, " \t\","); words.size() > 2 && words[0] == ".file")
      files[words[1]] = words[2];
    lines.push_back(line.substr(0, line.find("//")));
  }

  enum { OUTSIDE, HEAD, BODY } state = OUTSIDE;

  string pending, source, dynamic_shared;
  for (size_t n = 0; n < lines.size(); n++) {
    const string& line = lines[n];
    auto words = split(line, " \t,");
    if (words.empty()) continue;
    if (state == OUTSIDE) {
      if (line.find(".entry " + kernel.name + "(") != string::npos)
        state = HEAD;
      else if (line.starts_with(".extern .shared"))
        dynamic_shared = line;
      else if (line.starts_with(".global"))
        parser.symbols[variable(line).name] = 0;  // only messages live there
    } else if (state == HEAD) {
      if (words[0] == ".param") {
        Variable v = variable(line);
        int begin = (kernel.parameter_bytes + v.alignment - 1) / v.alignment * v.alignment;
        parser.symbols[v.name] = begin;
        kernel.parameter_bytes = begin + v.size;
        kernel.parameters.emplace_back(begin, v.size);
      }
      if (words[0] == ".reqntid") kernel.threads = stoi(words[1]);
      if (words[0] == "{") {
        state = BODY;
        if (!dynamic_shared.empty()) parser.declare_shared(dynamic_shared);
      }
    } else if (line[0] == '}' && words.size() == 1 &&
               (n + 1 == lines.size() || lines[n - 1].find(';') == string::npos)) {
      break;
    } else if (words[0] == ".loc") {
      source = files[words[1]] + ":" + words[2];
    } else if (words.size() == 1 && words[0].back() == ':') {
      parser.labels[words[0].substr(0, words[0].size() - 1)] = kernel.code.size();
    } else {
      pending += " " + line;
      for (size_t end; (end = pending.find(';')) != string::npos; pending.erase(0, end + 1)) {
        size_t begin = pending.find_first_not_of(" \t{}");
        if (begin >= end) continue;
        string text = pending.substr(begin, end - begin);
        try {
          parser.statement(text, n + 1, source);
        } catch (const std::exception&
                     error) {  // it may lie on a path that never runs, such as a sine's slow one
          Instruction& in = kernel.code.emplace_back();
          in.source = source;
          in.text = text + ": " + error.what();
          in.run = [](Warp&, Instruction&, u32) {
            throw Fault(801, "the emulator cannot run this");
          };
        }
      }
    }
  }
  if (state != BODY) throw Fault(500, "no such kernel in the module");
  for (auto& [index, label] : parser.branches) kernel.code[index].o[0] = parser.labels.at(label);
  kernel.code.emplace_back().flow = Flow::exit;
}
