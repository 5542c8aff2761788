// For record.py. `recorder DATA MODEL DRAWS` prints the model's dimension. Given points on its input, it
// also prints the density and the gradient at each, and the variables' names and draws at the first.
#include <stan/io/json/json_data.hpp>
#include <stan/model/model_header.hpp>

#include <fstream>
#include <iostream>

#include "models.hpp"

template <class Model>
int record(char** arguments) {
  std::ifstream file(arguments[1]);
  stan::json::json_data data(file);
  Model model(data);
  std::cout.precision(17);
  std::cout << model.num_params_r() << "\n";
  std::vector<double> numbers{std::istream_iterator<double>(std::cin), {}};
  const long dim = model.num_params_r();
  for (size_t start = 0; start < numbers.size(); start += dim) {
    Eigen::Matrix<stan::math::var, -1, 1> point = Eigen::Map<Eigen::VectorXd>(&numbers[start], dim);
    try {
      stan::math::var value = model.template log_prob<false, true>(point);  // with constants and Jacobians
      value.grad();
      std::cout << value.val();
      for (long k = 0; k < dim; k++) std::cout << " " << point[k].adj();
    } catch (const std::exception& error) {
      std::cerr << error.what() << "\n";
      std::cout << "-inf";
    }
    std::cout << "\n";
    stan::math::recover_memory();
  }
  if (numbers.empty()) return 0;
  std::vector<std::string> names;
  model.constrained_param_names(names);
  for (const auto& name : names) std::cout << name << " ";
  stan::rng_t random(1);
  Eigen::VectorXd first = Eigen::Map<Eigen::VectorXd>(numbers.data(), dim), values;
  for (int draw = 0; draw < std::atoi(arguments[3]); draw++) {
    model.write_array(random, first, values);
    std::cout << "\n" << values.transpose();
  }
  return 0;
}

int main(int, char** arguments) {
#define TRY(name) \
  if (std::string(arguments[2]) == #name) return record<name##_model_namespace::name##_model>(arguments);
  FOR_EACH_MODEL(TRY)
  return 1;
}
